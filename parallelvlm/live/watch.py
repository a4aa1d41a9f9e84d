"""`Live`: a camera that is being watched.

source -> Receiver (decodes and samples) -> FrameQueue (drops) -> Watcher (encodes and prefills) -> Window
                                                                             `-> Observer (standing questions)
"""

import threading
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
from parallelvlm.live.frames import FrameSampler
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.sources import AnySource, live_source
from parallelvlm.live.watcher import Status, Watcher
from parallelvlm.live.window import StreamMemory, Window
from parallelvlm.options import QUESTION, AnswerKeywords, PromptOptions, check_number
from parallelvlm.options.live import EventOptions, WatchOptions
from parallelvlm.stream import Stream
from parallelvlm.video import Video
from parallelvlm.video.load import read_picture

Questions = str | Sequence[str]


class Live:
    """Made by `VideoSpecDecoder.watch`. Any thread may use it. docs/live.md is the reference."""

    def __init__(
        self, engine: Engine, given: AnySource | None, options: WatchOptions, prompting: PromptOptions
    ) -> None:
        if engine.target.ranks.count > 1:
            raise OptionError("watch cannot run under tensor_parallel, whose processes would see different frames")
        engine.target.template.given(prompting.chat_template_kwargs)  # only to check them
        source = None if given is None else live_source(given, options)
        self._max_pixels, self._sampler = options.max_pixels, None if source else FrameSampler(options)
        self._pushing, self._first_push = threading.Lock(), 0.0
        self._watcher = Watcher(StreamMemory(engine, prompting), source, options)
        self.name = self._watcher.name  # it has no password in it
        weakref.finalize(self, self._watcher.close, wait=False)

    def push(self, frame: Any, seconds: float | None = None) -> None:
        """Takes a picture, and never waits for the model. `seconds` is its time, by default since the first push."""
        if not self._sampler:
            raise OptionError(f"this watch reads {self.name}; only watch(None) takes pushed frames")
        if seconds is not None:
            check_number("seconds", seconds, zero=True)
        self._watcher.check_open()
        with self._pushing:
            self._first_push = self._first_push or time.monotonic()
            seconds = time.monotonic() - self._first_push if seconds is None else float(seconds)
            if sampled := self._sampler.sample(seconds, lambda: read_picture(frame, self._max_pixels)):
                self._watcher.queue.put(sampled)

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
        """Stops reading. The last window can still be asked about."""
        self._watcher.close()

    def __enter__(self) -> "Live":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
