"""`parallelvlm watch` at work: a thread for each camera's events, and the main thread for signals and the status."""

import json
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from parallelvlm import Cancelled, Event, Live, ParallelVLMError, VideoError, VideoSpecDecoder
from parallelvlm.console.status_line import StatusLine
from parallelvlm.errors import printable
from parallelvlm.live.observer import Observation
from parallelvlm.live.records import as_record, save_snapshot
from parallelvlm.live.sources import LiveSource
from parallelvlm.live.webhook import Webhook
from parallelvlm.live.window import Window
from parallelvlm.system.storage import append_json
from parallelvlm.system.times import clock

REFRESH_SECONDS = 0.25


class Outputs(NamedTuple):
    file: Path | None
    as_json: bool
    snapshots: Path | None
    webhook: Webhook | None
    caption: str | None  # the question that gives one
    generation: Mapping[str, Any]  # for that


class Reporter:
    """An event is on the disk before it is printed or sent."""

    def __init__(self, outputs: Outputs, line: StatusLine) -> None:
        self._outputs, self._line, self._writing = outputs, line, threading.Lock()
        self.is_stopping = False

    def report(self, number: int, source: str, events: Sequence[Event], window: Window) -> None:
        outputs = self._outputs
        snapshot = description = None
        with self._unless_it_fails("snapshot"):
            snapshot = str(save_snapshot(outputs.snapshots, number, source, window)) if outputs.snapshots else None
        with self._unless_it_fails("description"):
            description = self._describe(window, outputs.caption) if outputs.caption else None
        for event in events:
            record = as_record(source, event, window, description=description, snapshot=snapshot)
            with self._writing:
                if outputs.file:
                    append_json(outputs.file, record)
                if outputs.webhook:
                    outputs.webhook.send(record)
                self._line.result(json.dumps(record) if outputs.as_json else _in_words(source, event, description))

    def _describe(self, window: Window, question: str) -> str:
        options: dict[str, Any] = {"do_sample": False, "on_progress": lambda _: not self.is_stopping}
        return window.ask(question, **options, **self._outputs.generation).text.strip()

    @contextmanager
    def _unless_it_fails(self, part: str) -> Iterator[None]:
        """An event is not lost for want of a part."""
        try:
            with suppress(Cancelled):
                yield
        except ParallelVLMError as error:
            self._line.say(f"warning: an event has no {part}: {error}")


def _in_words(source: str, event: Event, description: str | None) -> str:
    parts = [time.strftime("%H:%M:%S"), f"{source} at {clock(round(event.time, 1))}"]
    parts += [f"{event.kind}: {event.question} ({event.probability:.0%})", description or ""]
    return printable(" | ".join(filter(None, parts)))


class Camera:
    def __init__(self, number: int, live: Live, observations: Iterator[Observation]) -> None:
        self._number, self._live, self._observations = number, live, observations
        self._probabilities: Mapping[str, float] = {}
        self.problem: VideoError | None = None

    def run(self, reporter: Reporter, line: StatusLine, is_alone: bool) -> None:
        """A source that fails does not stop the others."""
        try:
            for window, probabilities, events in self._observations:
                self._probabilities = probabilities
                if events:
                    reporter.report(self._number, self._live.name, events, window)
        except VideoError as error:
            if is_alone:
                raise
            self.problem = error
            line.say(f"error: {error}")

    def __str__(self) -> str:
        status = self._live.status
        parts = [f"yes {each:.0%}" for each in self._probabilities.values()]
        if status.state != "watching":
            parts.insert(0, "failed" if self.problem else status.state)
        elif status.delay is not None:
            parts.append(f"delay {status.delay:.1f} s")
        counts = {"frames": status.sampled, "static": status.static, "dropped": status.dropped}
        parts += [f"{count:,} {name}" for name, count in counts.items() if count]
        return f"{self._live.name}: {', '.join(parts)}"


@contextmanager
def _stopping_on_signals(reporter: Reporter) -> Iterator[None]:
    """The first signal asks for a stop, and a second one has its usual effect."""

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def stop(*_: object) -> None:
        reporter.is_stopping = True
        restore()

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in usual.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    finally:
        restore()


def monitor(
    decoder: VideoSpecDecoder,
    sources: Sequence[LiveSource],
    watching: Mapping[str, Any],
    questions: Sequence[str],
    thresholds: Mapping[str, Any],
    outputs: Outputs,
) -> int:
    """Until every source has ended, or a signal comes. Returns the exit status."""
    with ExitStack() as stack:
        line = stack.enter_context(StatusLine(len(sources)).showing("parallelvlm.live"))
        reporter = Reporter(outputs, line)
        stack.enter_context(_stopping_on_signals(reporter))
        if outputs.webhook:
            stack.enter_context(outputs.webhook.running(lambda: reporter.is_stopping))
        threads = stack.enter_context(ThreadPoolExecutor(len(sources), "parallelvlm-events"))
        cameras, running = list[Camera](), []
        for number, source in enumerate(sources, 1):
            live = stack.enter_context(decoder.watch(source, **watching))
            cameras.append(Camera(number, live, live.observations(questions, **thresholds)))
            running.append(threads.submit(cameras[-1].run, reporter, line, len(sources) == 1))
        line.say(f"watching {', '.join(source.name for source in sources)} (Ctrl-C stops)")
        while not reporter.is_stopping:
            done, left = wait(running, REFRESH_SECONDS, FIRST_EXCEPTION)
            if not left or any(future.exception() for future in done):
                break
            line.show(list(map(str, cameras)))
    for future in running:
        future.result()
    for camera in cameras:
        line.say(str(camera))
    return int(any(camera.problem for camera in cameras))
