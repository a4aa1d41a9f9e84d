"""Answers go to stdout. Reasoning, progress, figures and warnings go to stderr."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from parallelvlm.answer import Answer, Progress, Stats
from parallelvlm.errors import printable
from parallelvlm.locating.shapes import Location

if TYPE_CHECKING:
    from parallelvlm import Stream
    from parallelvlm.console.remote import RemoteStream
    from parallelvlm.speech import Transcript

STAGES = {
    "speech": ("transcribing", "s"),
    "scan": ("scanning", "s"),
    "vision": ("encoding frames", "frame"),
    "prefill": ("reading the prompt", "layer"),
}
LONG_WAIT_SECONDS = 5
SHOWN_CHOICES = 5
DIM = "\033[2m{}\033[0m"


def note(*lines: str) -> None:
    """Each is printed as one line, whatever it holds."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def is_first_rank(arguments: argparse.Namespace) -> bool:
    """Under tensor parallelism every process works out the same answer, and only the first talks to the user."""
    return not getattr(arguments, "tensor_parallel", False) or os.environ.get("RANK", "0") == "0"


def quiet_loading() -> None:
    """Keeps the bars for downloads, and drops the one for weights that are on disk, which takes a moment."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()
        enable_progress_bars()


@contextmanager
def progress_bar(
    total: int, done: int, is_shown: bool, unit: str = "answer"
) -> Iterator[tuple[Any, Callable[[str], None]]]:
    """A bar, and a `note` that does not garble it."""
    from tqdm import tqdm

    def say(line: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            note(line)

    with tqdm(total=total, initial=done, unit=unit, disable=not is_shown) as bar:
        yield bar, say


class Bars:
    """An `on_progress` callback: a bar for each stage on a terminal, and a line for each frame in a log."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None

    def __call__(self, progress: Progress) -> None:
        from tqdm import tqdm

        if progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            if sys.stderr.isatty() and progress.stage in STAGES:
                label, unit = STAGES[progress.stage]
                self._bar = tqdm(desc=label, total=progress.total, unit=unit, leave=False)
        if self._bar is not None:
            self._bar.update(progress.done - self._bar.n)
        elif progress.stage == "vision" and progress.done:
            note(f"encoding frames: {progress.done}/{progress.total}")
        elif progress.stage == "speech" and progress.done:
            note(f"transcribing: {progress.done}/{progress.total} s")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._stage, self._bar = "", None


def figures(answer: Answer) -> str:
    stats = answer.stats
    parts = [f"{stats.new_tokens} token{'s' * (stats.new_tokens != 1)}"]
    parts[0] += " (cut at the limit)" * (answer.finish_reason == "length")
    parts += [f"first after {stats.first_token_seconds:.1f} s"]
    if stats.target_passes:
        parts += [f"{stats.tokens_per_second:.1f} tokens/s", f"{stats.tokens_per_pass:.2f} tokens/pass"]
    parts += [f"{stats.total_seconds:.1f} s in all", f"drafter {stats.drafter}", f"kernels {stats.backend}"]
    return " | ".join(parts + [f"seed {stats.seed}"] * (stats.seed is not None) + lossy(stats))


def seen(answer: Answer, select: str | None) -> str:
    count = len(set(answer.frame_times))  # Qwen gets a still twice
    return f"saw {count} frame{'s' * (count != 1)}" + f" (select {select})" * (select not in (None, "even"))


def heard(answer: Answer, transcript: "Transcript | None") -> str:
    """`transcript` is all that there is, of which the model may have got a part."""
    if transcript is None or transcript.problem:
        return "heard nothing"
    if not transcript.cues:
        return "no speech" if transcript.origin else "no sound"
    given, total = len(answer.transcript), len(transcript.cues)
    part = f"{given:,} of " * (given < total)
    return f"heard {part}{total:,} line{'s' * (total != 1)} ({transcript.origin})"


def basis(answer: Answer, select: str | None, transcript: "Transcript | None") -> str:
    """What an answer was made from."""
    return f"{seen(answer, select)} | {heard(answer, transcript)}"


def lossy(stats: Stats) -> list[str]:
    return [f"lossy: {', '.join(stats.lossy)}"] if stats.lossy else []


def would_gain_from_fast(stats: Stats) -> bool:
    on_cpu_kernels = stats.backend not in ("pytorch", "triton")
    return on_cpu_kernels and stats.first_token_seconds > LONG_WAIT_SECONDS


def optional_fields(answer: Answer) -> dict[str, Any]:
    """For JSON output: those of `reasoning`, `parsed`, `probabilities`, `logprobs` and `transcript` that it has."""
    logprobs = None if answer.logprobs is None else [asdict(each) for each in answer.logprobs]
    parts = {name: getattr(answer, name) for name in ("reasoning", "parsed", "probabilities")} | {"logprobs": logprobs}
    parts["transcript"] = [cue._asdict() for cue in answer.transcript] or None
    return {name: value for name, value in parts.items() if value is not None}


def _show_reasoning(stream: "Stream | RemoteStream") -> None:
    for piece in stream.reasoning_pieces():
        print(DIM.format(piece) if sys.stderr.isatty() else piece, end="", file=sys.stderr, flush=True)
    if stream.reasoning:
        print("\n", file=sys.stderr, flush=True)


def show(stream: "Stream | RemoteStream", arguments: argparse.Namespace, basis_of: Callable[[Answer], str]) -> None:
    begun, as_json = False, arguments.json
    with stream:
        if not as_json:
            _show_reasoning(stream)
        for piece in stream:
            if not as_json and (piece := piece if begun else piece.lstrip()):
                begun = True
                encoding = sys.stdout.encoding or "utf-8"
                print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    answer = stream.answer
    record: dict[str, Any] = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
    record["frame_times"] = answer.frame_times
    print(
        json.dumps(record | optional_fields(answer) | {"stats": answer.stats.to_dict()}) if as_json else "", flush=True
    )
    if answer.probabilities and not as_json:
        likeliest = sorted(answer.probabilities.items(), key=lambda pair: -pair[1])[:SHOWN_CHOICES]
        note(" | ".join(f"{choice} {probability:.1%}" for choice, probability in likeliest))
    if answer.reasoning and not answer.text and answer.finish_reason == "length":
        note("hint: the model was still thinking; raise --max-new-tokens")
    if arguments.precision == "exact" and "precision" not in answer.stats.lossy and would_gain_from_fast(answer.stats):
        whose = "the server's " if arguments.server else ""
        note(f"hint: {whose}--precision fast gives the first token sooner, in 8 bits and so not exactly")
    note(f"{figures(answer)} | {basis_of(answer)}")


def location_figures(location: Location) -> str:
    stats = location.stats
    doubtful = f", {location.doubtful} coordinates by the model" * bool(location.doubtful)
    verdict = "verified" if location.verified else f"not verified{doubtful}"
    parts = [verdict if location.found else "nothing found", f"{stats.target_passes} target passes"]
    return " | ".join(
        [*parts, f"decoded in {stats.decode_seconds:.2f} s", f"{stats.total_seconds:.1f} s in all", *lossy(stats)]
    )
