"""HTML for the page. Whatever a model or a visitor wrote goes through `escape`, and pictures are inline."""

import base64
import html
import io
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from PIL import Image

from parallelvlm import Answer, Location, Video
from parallelvlm.cli.locate import figures as location_figures
from parallelvlm.cli.terminal import lossy
from parallelvlm.demos.race import Lap
from parallelvlm.eval.report import first_difference
from parallelvlm.stream import Detokenizer

THUMBNAIL, LARGE = 224, 720
DIMMED = 0.3
LEGEND = '<p class="legend"><span class="drafted">drafted, then verified</span> <span>written by the model</span></p>'
WELCOME = '<p class="hint">Add a video and ask about it. Follow-up questions start at once.</p>'


def escape(text: str) -> str:
    """Also for Gradio's templates."""
    return html.escape(text).translate({ord(mark): f"&#{ord(mark)};" for mark in "${}`"})


def status(text: str = "", share: float | None = None, problem: bool = False) -> str:
    bar = "" if share is None else f'<progress value="{share:.3f}"></progress>'
    return f'<p class="status{" problem" * problem}" role="status">{escape(text)}{bar}</p>'


def _coloured(answer: Answer, tokenizer: Any) -> str:
    ids, text = answer.token_ids, Detokenizer(tokenizer)
    pieces = [text.piece(ids[:count], count == len(ids)) for count in range(1, len(ids) + 1)]
    pieces[0] = pieces[0].lstrip()
    runs = groupby(zip(answer.drafted, pieces, strict=True), lambda pair: pair[0])
    return "".join(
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
    parts += lossy(stats)
    parts += {"cancelled": ["stopped"], "length": ["cut at the length limit"]}.get(answer.finish_reason, [])
    return " · ".join(f"<span>{part}</span>" for part in parts)


def turn(question: str, body: str, figures: str = "") -> str:
    return f'<p class="question">{escape(question)}</p><p class="answer">{body}</p><p class="figures">{figures}</p>'


def conversation(turns: Sequence[tuple[str, Answer]], tokenizer: Any) -> str:
    return "".join(turn(question, _coloured(answer, tokenizer), _figures(answer)) for question, answer in turns)


def _picture(frame: Any, kept: list[list[bool]] | None, side: int = THUMBNAIL) -> str:
    picture = Image.fromarray(frame)
    picture.thumbnail((side, side))
    if kept:
        light = Image.fromarray(np.where(kept, 1, DIMMED).astype(np.float32)).resize(
            picture.size, Image.Resampling.NEAREST
        )
        picture = Image.fromarray((np.asarray(picture) * np.asarray(light)[..., None]).astype(np.uint8))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def frames(video: Video | None, answer: Answer | None = None, blind_block: bool = False) -> str:
    if video is None:
        return ""
    kept = answer.kept if answer and answer.kept and len(answer.kept) == len(video) else None
    note = f"The model sees all of these {len(video)} frames." if len(video) > 1 else "The model sees this frame."
    if answer and kept:
        stats = answer.stats
        note += " Pruning kept the bright patches for drafting:"
        note += f" {stats.kept_visual_tokens:,} of {stats.visual_tokens:,}."
        if blind_block and stats.drafter == "block":
            note += " The drafter self uses them. This block drafter does without, and reads the model's own states."
    figures = (
        f'<figure><img alt="The frame at {time:.1f} seconds" src="{_picture(frame, kept[number] if kept else None)}">'
        f"<figcaption>{int(round(time, 1) // 60)}:{round(time, 1) % 60:04.1f}</figcaption></figure>"
        for number, (frame, time) in enumerate(zip(video.frames, video.timestamps, strict=True))
    )
    return f'<p class="hint">{note}</p><div class="frames">{"".join(figures)}</div>'


def _marks(location: Location) -> str:
    """SVG, in shares of the frame. A path ends on a filled dot, and in 3-D nearer dots are larger."""
    if location.shape == "box":
        (left, top), (right, bottom) = location.points
        return f'<rect x="{left:.2%}" y="{top:.2%}" width="{right - left:.2%}" height="{bottom - top:.2%}"/>'
    lines = (
        f'<line x1="{a[0]:.2%}" y1="{a[1]:.2%}" x2="{b[0]:.2%}" y2="{b[1]:.2%}"/>' for a, b in pairwise(location.points)
    )
    dots = (f'<circle cx="{x:.2%}" cy="{y:.2%}" r="{9 - 6 * z[0] if z else 5:.1f}"/>' for x, y, *z in location.points)
    return "".join([*lines, *dots])


def found(video: Video, location: Location) -> str:
    picture = f'<img alt="The last frame, with the {location.shape}" src="{_picture(video.frames[-1], None, LARGE)}">'
    points = " ".join(f"({', '.join(f'{value:.3f}' for value in point)})" for point in location.points)
    captions = "".join(f'<p class="hint">{line}</p>' for line in (location_figures(location).replace("|", "·"), points))
    return f'<div class="marked">{picture}<svg>{_marks(location)}</svg></div>{captions}'


def _speed(lap: Lap) -> float | None:
    return lap.run.decoded / lap.run.decode_seconds if lap.run.passes else None


def race(question: str, laps: Sequence[Lap]) -> str:
    if not laps:
        return ""
    rows = [
        [lap.name, f"{lap.run.first_token_seconds:.1f} s", f"{_speed(lap) or 0:.1f}", f"{lap.run.total_seconds:.1f} s"]
        for lap in laps
    ]
    verdict = ""
    if len(laps) == 2:
        (_, ours), (_, stock) = laps
        fast, slow = map(_speed, laps)
        ratios = [stock.first_token_seconds / ours.first_token_seconds, fast and slow and fast / slow]
        rows += [
            [
                "speed-up",
                *(f"<b>{x:.1f}&times;</b>" if x else "" for x in [*ratios, stock.total_seconds / ours.total_seconds]),
            ]
        ]
        verdict = f"The tokens are equal: all {len(ours.token_ids)}."
        if difference := first_difference(ours.token_ids, stock.token_ids, ours.gaps):
            verdict = f"The tokens differ from number {difference['index'] + 1} on."
            verdict += (
                "" if difference["gap"] is None else f" The best two were {difference['gap']:.2g} logits apart there."
            )
    header = "".join(f"<th>{title}</th>" for title in ("", "first token", "tokens/s", "in all"))
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    table = f"<table><tr>{header}</tr>{body}</table>"
    return f'<p class="hint">Race: {escape(question)}</p>{table}<p class="verdict">{verdict}</p>'
