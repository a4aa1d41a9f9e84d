"""HTML for the Live tab: the player, and the standing questions' probabilities over time."""

import base64
from collections.abc import Sequence

from parallelvlm.demos.live_streams import HISTORY_SECONDS, Point, VisitorStream
from parallelvlm.demos.pictures import clock
from parallelvlm.demos.views import escape
from parallelvlm.options.live import EventOptions
from parallelvlm.video.render import Mover, shapes_clip

EXAMPLE_SECONDS = 30
VERDICTS = {"start": "Yes", "end": "No"}
WAITING = '<p class="hint">Start your camera or the example. The server keeps only the last few frames, in memory.</p>'


def player() -> str:
    square = Mover("blue", "square", (-0.1, 0.35), (1.6, 0.35), shown=(0.15, 0.5), radius=56)
    circle = Mover("red", "circle", (0.5, 0.6), (0.5, 0.6), shown=(0.7, 0.85), radius=56)
    example = base64.b64encode(shapes_clip([square, circle], "libx264", EXAMPLE_SECONDS).getvalue()).decode()
    buttons = {"camera": "Use my camera", "example": "Play an example", "end": "End"}
    return (
        f'<video muted loop playsinline hidden data-example="data:video/mp4;base64,{example}"></video><div>'
        + "".join(f'<button data-source="{source}">{label}</button>' for source, label in buttons.items())
        + '</div><p class="status problem" role="status"></p>'
    )


def _line(history: Sequence[Point], number: int) -> str:
    """The newest point is at the right edge, and a probability of 1 at the top."""
    start = history[-1].time - HISTORY_SECONDS
    points = " ".join(f"{time - start:.1f},{100 * (1 - values[number]):.1f}" for time, values in history)
    return f'<polyline class="series-{number}" points="{points} {points.rpartition(" ")[2]}"/>'


def _chart(questions: Sequence[str], history: Sequence[Point]) -> str:
    legend = "".join(
        f'<li><i class="series-{number}"></i><b>{probability:.0%}</b> <span>{escape(question)}</span></li>'
        for number, (question, probability) in enumerate(zip(questions, history[-1].probabilities, strict=True))
    )
    level = 100 * (1 - EventOptions.threshold)
    return (
        f'<ul class="questions">{legend}</ul>'
        f'<svg viewBox="0 0 {HISTORY_SECONDS} 100" preserveAspectRatio="none" role="img" aria-label="Probabilities">'
        f'<line x2="{HISTORY_SECONDS}" y1="{level:.0f}" y2="{level:.0f}"/>'
        f"{''.join(_line(history, number) for number in range(len(questions)))}</svg>"
        f'<p class="hint">The probability of yes over the last {HISTORY_SECONDS} s. An event starts at the dashes.</p>'
    )


def board(stream: VisitorStream) -> str:
    status, history = stream.live.status, stream.history
    if not history:
        return '<p class="hint">Encoding the first frame.</p>'
    events = "".join(
        f"<li><time>{clock(event.time)}</time> {VERDICTS[event.kind]}: {escape(event.question)}</li>"
        for event in reversed(stream.events.copy())
    )
    counts = f"{status.sampled:,} frames, {status.static:,} with no change, {status.dropped:,} dropped for lack of time"
    return (
        _chart(stream.questions, history) if stream.questions else ""
    ) + f'<ul class="events">{events}</ul><p class="figures">{counts} · delay {status.delay or 0:.1f} s</p>'
