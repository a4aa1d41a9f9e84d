"""HTML for the page's text. Whatever a model or a visitor wrote goes through `escape`."""

import html
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from parallelvlm import Answer
from parallelvlm.demos.race import NamedRun
from parallelvlm.engine.detokenizer import AnswerText
from parallelvlm.eval.methods import TimedAnswer, first_difference
from parallelvlm.models.thinking import Thinking

CHAT = '<div class="turns" tabindex="0" role="region" aria-label="Conversation">${value}</div>'
LEGEND = '<p class="legend"><span class="drafted">drafted, then verified</span> <span>written by the model</span></p>'
WELCOME = '<p class="hint">Add a video and ask about it. Follow-up questions start at once.</p>'
READY = '<p class="hint">Ask about the video. Follow-up questions start at once.</p>'
PRECISION_NOTES = {
    "exact": "Exact gives the model's own answer, token for token.",
    "fast": "Fast starts sooner because it reads the video in 8 bits, so its answer can differ from the model's own.",
}
ROUNDED_NOTE = "This server has rounded the model's weights, so an answer can differ from the model's own."
LOSSY = {"precision": "Fast", "weights": "rounding"}


class Turn(NamedTuple):
    question: str
    answer: Answer
    basis: str = ""  # what the model saw and heard, in words


def escape(text: str) -> str:
    """Escapes text for HTML, and for Gradio's templates too."""
    return html.escape(text).translate({ord(mark): f"&#{ord(mark)};" for mark in "${}`"})


def status(text: str = "", share: float | None = None, problem: bool = False, notice: str = "") -> str:
    bar = "" if share is None else f'<progress value="{share:.3f}"></progress>'
    line = f'<p class="status{" problem" * problem}" role="status">{escape(text)}{bar}</p>'
    return line + (notice and f'<p class="hint notice" role="status">{escape(notice)}</p>')


def moment(seconds: float, content: str, is_first: bool, kind: str) -> str:
    """A button that plays the video from there. Tab stops at the first of a group, and arrow keys reach the others."""
    return f'<button class="{kind}" data-time="{seconds:.3f}" tabindex="{0 if is_first else -1}">{content}</button>'


def precision_note(precision: str, is_rounded: bool = False) -> str:
    return f'<p class="hint">{ROUNDED_NOTE if is_rounded else PRECISION_NOTES[precision]}</p>'


def ahead(text: str) -> str:
    """The status line of the work that is done ahead of a question."""
    return text and f'<p class="hint">{escape(text)}</p>'


def reasoning(text: str | None) -> str:
    return f'<span class="reasoning">{escape(text)}</span>' if text else ""


def _coloured(answer: Answer, tokenizer: Any) -> str:
    thinking = None if answer.reasoning is None else Thinking.of(tokenizer, is_open=True)
    ids, text = answer.token_ids, AnswerText(tokenizer, thinking)
    pieces = [text.piece(ids[:count], count == len(ids)) for count in range(1, len(ids) + 1)]
    pieces[0] = pieces[0].lstrip()
    runs = groupby(zip(answer.drafted, pieces, strict=True), lambda pair: pair[0])
    return reasoning(answer.reasoning) + "".join(
        f'<span class="{"drafted" if drafted else "written"}">{escape("".join(piece for _, piece in run))}</span>'
        for drafted, run in runs
    )


def _figures(answer: Answer) -> str:
    stats = answer.stats
    parts = [f"first token after <b>{stats.first_token_seconds:.2f} s</b>"]
    if stats.target_passes:
        parts += [
            f"<b>{stats.tokens_per_second:.1f}</b> tokens/s",
            f"<b>{stats.tokens_per_pass:.2f}</b> tokens per pass",
        ]
    parts += [f"drafter {stats.drafter}", *([] if stats.seed is None else [f"seed {stats.seed}"])]
    parts += [f"{' and '.join(LOSSY[name] for name in stats.lossy)}, so not exact"] * bool(stats.lossy)
    parts += {"cancelled": ["stopped"], "length": ["cut at the length limit"]}.get(answer.finish_reason, [])
    return " · ".join(f"<span>{part}</span>" for part in parts)


def turn(question: str, body: str, figures: str = "", basis: str = "") -> str:
    figures += basis and f'<span class="basis">{escape(basis)}</span>'
    return f'<p class="question">{escape(question)}</p><p class="answer">{body}</p><p class="figures">{figures}</p>'


def conversation(turns: Sequence[Turn], tokenizer: Any) -> str:
    return "".join(
        turn(question, _coloured(answer, tokenizer), _figures(answer), basis) for question, answer, basis in turns
    )


def _speed(run: TimedAnswer) -> float | None:
    return run.decoded / run.decode_seconds if run.passes else None


def _verdict(runs: Sequence[NamedRun], tokenizer: Any) -> str:
    (_, speculative), (_, stock) = runs
    count = len(speculative.token_ids)
    difference = first_difference(speculative.token_ids, stock.token_ids, speculative.gaps)
    if not difference:
        luck = " Fast does not promise that." * ("precision" in speculative.lossy)
        return f'<p class="verdict">The tokens are equal: all {count}.{luck}</p>'
    verdict = f"The tokens differ from number {difference['index'] + 1} on."
    if speculative.lossy:
        verdict += f" That can happen with {LOSSY[speculative.lossy[0]]}, which is not exact."
    elif difference["gap"] is not None:
        verdict += f" The best two were {difference['gap']:.2g} logits apart there."
    if count != len(stock.token_ids):
        verdict += f" The answers have {count} and {len(stock.token_ids)} tokens, so their times in all do not compare."
    answers = (
        f'<p class="hint"><b>{name}:</b> {escape(tokenizer.decode(run.token_ids, skip_special_tokens=True))}</p>'
        for name, run in runs
    )
    return f'<p class="verdict">{verdict}</p>{"".join(answers)}'


def _speed_ups(runs: Sequence[NamedRun]) -> list[str]:
    (_, speculative), (_, stock) = runs
    fast, slow = _speed(speculative), _speed(stock)
    same_length = len(speculative.token_ids) == len(stock.token_ids)
    ratios = [
        stock.first_token_seconds / speculative.first_token_seconds,
        fast / slow if fast and slow else None,
        stock.total_seconds / speculative.total_seconds if same_length else None,
    ]
    return [f"<b>{ratio:.1f}&times;</b>" if ratio else "" for ratio in ratios]


def race(question: str, runs: Sequence[NamedRun], tokenizer: Any) -> str:
    if not runs:
        return ""
    rows = [
        [name, f"{run.first_token_seconds:.1f} s", f"{_speed(run) or 0:.1f}", f"{run.total_seconds:.1f} s"]
        for name, run in runs
    ]
    verdict = ""
    if len(runs) == 2:
        rows.append(["speed-up", *_speed_ups(runs)])
        verdict = _verdict(runs, tokenizer)
    header = "".join(f"<th>{title}</th>" for title in ("", "first token", "tokens/s", "in all"))
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<p class="hint">Race: {escape(question)}</p><table><tr>{header}</tr>{body}</table>{verdict}'
