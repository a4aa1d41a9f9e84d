"""`Live`: a camera that is being watched.

source -> Receiver (decodes and samples) -> FrameQueue (drops) -> Watcher (encodes and prefills) -> Window
                                                                             `-> Observer (standing questions)
"""

import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, overload

from typing_extensions import Unpack

from parallelvlm.answer import Answer
from parallelvlm.engine.core import Engine
from parallelvlm.errors import OptionError
from parallelvlm.live.events import Event, checked_questions
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.recording_watcher import RecordingWatcher
from parallelvlm.live.sources import AnySource, live_source
from parallelvlm.live.stream_watcher import CameraWatcher, PushWatcher
from parallelvlm.live.watcher import Status, Watcher, running
from parallelvlm.live.window import StreamMemory, Window
from parallelvlm.options import QUESTION, AnswerKeywords, PromptOptions, check_number
from parallelvlm.options.live import EventOptions, WatchOptions
from parallelvlm.stream import Stream
from parallelvlm.video import Video
from parallelvlm.video.load import read_picture

Questions = str | Sequence[str]


def _watcher(given: AnySource | None, memory: StreamMemory, options: WatchOptions) -> Watcher:
    if given is None:
        return PushWatcher(memory, options)
    source = live_source(given, options)
    return (RecordingWatcher if source.is_finished else CameraWatcher)(source, memory, options)


class Live:
    """Made by `VideoSpecDecoder.watch`. Any thread may use it. docs/live.md is the reference."""

    def __init__(
        self, engine: Engine, given: AnySource | None, options: WatchOptions, prompting: PromptOptions
    ) -> None:
        if engine.target.ranks.count > 1:
            raise OptionError("watch cannot run under tensor_parallel, whose processes would see different frames")
        engine.target.template.given(prompting)  # only to check them
        self._watcher = _watcher(given, StreamMemory(engine, prompting), options)
        self._max_pixels = options.max_pixels
        self.name = self._watcher.name  # it has no password in it
        running.add(self._watcher)
        weakref.finalize(self, self._watcher.stop)

    def push(self, frame: Any, seconds: float | None = None) -> None:
        """Takes a picture, and never waits for the model. `seconds` is its time, by default since the first push."""
        if not isinstance(self._watcher, PushWatcher):
            raise OptionError(f"this watch reads {self.name}; only watch(None) takes pushed frames")
        if seconds is not None:
            check_number("seconds", seconds, zero=True)
            seconds = float(seconds)
        self._watcher.push(lambda: read_picture(frame, self._max_pixels), seconds)

    @property
    def window(self) -> Window:
        """The newest. It stays as it is while the stream goes on."""
        return self._watcher.window()

    @property
    def video(self) -> Video:
        """The newest window, as the model sees it."""
        return self.window.video

    @property
    def status(self) -> Status:
        return self._watcher.status

    @overload
    def ask(self, question: str = ..., **options: Unpack[AnswerKeywords]) -> Answer: ...
    @overload
    def ask(self, question: list[str] | tuple[str, ...], **options: Unpack[AnswerKeywords]) -> list[Answer]: ...

    def ask(
        self, question: str | list[str] | tuple[str, ...] = QUESTION, **options: Unpack[AnswerKeywords]
    ) -> Answer | list[Answer]:
        return self._current_window().ask(question, **options)

    def stream(self, question: str = QUESTION, **options: Unpack[AnswerKeywords]) -> Stream:
        return self._current_window().stream(question, **options)

    def _current_window(self) -> Window:
        window = self.window
        if (state := self.status.state) in ("quiet", "reconnecting"):
            age = time.monotonic() - window.arrival
            warnings.warn(f"{self.name} is {state}, so the answer is about {age:.0f} s ago", stacklevel=3)
        return window

    def observations(
        self, *questions: Questions, threshold: float = EventOptions.threshold, end_threshold: float | None = None
    ) -> Iterator[Observation]:
        """Each window as it becomes ready, with the standing questions' probabilities and any events."""
        observer = Observer(checked_questions(questions), EventOptions(threshold, end_threshold))
        return self._keeping_open(self._watcher.observations(observer))

    def _keeping_open(self, observations: Iterator[Observation]) -> Iterator[Observation]:
        """The generator holds `self`, which would close once it is collected."""
        yield from observations

    def events(
        self, *questions: Questions, threshold: float = EventOptions.threshold, end_threshold: float | None = None
    ) -> Iterator[Event]:
        """When the answer to a standing question turns to yes, and back. It ends with the source, or at `close`."""
        if not checked_questions(questions):
            raise OptionError('give a standing question, such as events("Is there a person?")')
        observations = self.observations(*questions, threshold=threshold, end_threshold=end_threshold)
        return (event for observation in observations for event in observation.events)

    def close(self) -> None:
        """Stops reading. The last window can still be asked about, and pushed frames first give their events."""
        try:
            if isinstance(self._watcher, PushWatcher):
                self._watcher.finish()
        finally:
            self._watcher.close()

    def __enter__(self) -> "Live":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._watcher.stop()
        self.close()
