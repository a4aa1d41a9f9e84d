"""The newest frames of a stream, as a prompt. Each frame is encoded once, and each window is prefilled anew.

Evicting the oldest frame's rows and shifting the others would save that prefill, and would not be exact.
"""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np
from typing_extensions import Unpack

from parallelvlm.answer import Answer
from parallelvlm.engine.call import Call, run
from parallelvlm.engine.core import Engine
from parallelvlm.engine.request import Handling, Request
from parallelvlm.live.frames import Frame
from parallelvlm.models.template import first_turn
from parallelvlm.options import (
    QUESTION,
    AnswerKeywords,
    FrameOptions,
    GenerationOptions,
    PromptOptions,
    RedundancyOptions,
    check_text,
)
from parallelvlm.options.declaring import check_keywords
from parallelvlm.options.live import WatchOptions
from parallelvlm.prompts.messages import Conversation
from parallelvlm.prompts.session import ONE_TOKEN, VideoSession
from parallelvlm.runtime.lru import LruCache
from parallelvlm.stream import Stream
from parallelvlm.system.timer import Timer
from parallelvlm.video import Video

WORDING = "{}\nAnswer with one word."  # of a standing question
YES_OR_NO = replace(ONE_TOKEN, choices=("Yes", "No"))
PATIENCE_SECONDS = 2  # a new window gives way to answers for this long. Else steady questions would stop the camera
CACHED_WINDOWS = 3  # there is room for the encoded frames of this many
PREDICTIONS = 32  # the most questions whose last answer is kept


@dataclass
class StreamMemory:
    """What the windows of one stream share. It is apart from the decoder's cache, which a camera would flush."""

    engine: Engine
    prompting: PromptOptions
    frames: LruCache = field(default_factory=lambda: LruCache(0))
    answers: dict[str, Sequence[int]] = field(default_factory=dict)  # the last to each question, for the drafters
    adapter_state: object = None  # under which those frames were encoded

    def handling(self, patience: float = 0.0, question: str = "") -> Handling:
        if self.adapter_state != (state := self.engine.target.adapters.state()):
            self.adapter_state = state
            self.frames.clear()
        return Handling(patience, self.frames, self.answers.get(question, ()))

    def remember(self, question: str, answer: Answer) -> None:
        others = [pair for pair in self.answers.items() if pair[0] != question][1 - PREDICTIONS :]
        self.answers = dict([*others, (question, answer.token_ids)])


class WindowPrompt:
    """Holds a window's prefix for as long as it lives. The windows of a scene that does not change share one."""

    def __init__(self, memory: StreamMemory, frames: Sequence[Frame], fps: float) -> None:
        self.memory, self._pictures, self._offsets = memory, [frame.picture for frame in frames], _offsets(frames)
        self.video = Video(np.stack(self._pictures), self._offsets, self._offsets[-1] + 1 / fps)
        self._adapter_state = memory.engine.target.adapters.state()
        self._sessions: tuple[VideoSession, VideoSession] | None = None
        self._opening = threading.Lock()
        self._is_prefilled, self._probabilities = False, dict[str, float]()

    def serves(self, frames: Sequence[Frame]) -> bool:
        """If all its pictures are one, it does not matter how far apart they are."""
        pictures = [id(frame.picture) for frame in frames]
        is_same = pictures == [id(picture) for picture in self._pictures]
        is_current = self._adapter_state == self.memory.engine.target.adapters.state()
        return is_same and is_current and (len(set(pictures)) == 1 or _offsets(frames) == self._offsets)

    @property
    def sessions(self) -> tuple[VideoSession, VideoSession]:
        """One session for questions, and one for standing questions, which a model must answer without thinking."""
        with self._opening:
            if not self._sessions:
                engine, prompting = self.memory.engine, self.memory.prompting
                conversation, prompt = Conversation.about(self.video, FrameOptions()), first_turn("?", prompting.system)
                session = VideoSession(engine, conversation, RedundancyOptions(), prompt, prompting)
                session.hold_prefix()
                self.memory.frames.stretch(0 if engine.target.hooks else CACHED_WINDOWS * session.encoded_bytes)
                self._sessions = session, session.without_thinking()
            return self._sessions

    def prefill(self, questions: Sequence[str], stop: threading.Event | None) -> dict[str, float]:
        """The first standing question is prefilled with the frames, and the others share a pass."""
        session, standing = self.sessions
        handling = self.memory.handling(PATIENCE_SECONDS)
        if new := [question for question in questions if question not in self._probabilities]:
            prompts = [first_turn(WORDING.format(question.strip()), session.options.system) for question in new]
            calls = [standing.calls(prompt, [YES_OR_NO], Timer(), None, handling)[0] for prompt in prompts]
            for question, answer in zip(new, run(*calls, stop=stop), strict=True):
                assert answer.probabilities
                self._probabilities[question] = answer.probabilities["Yes"]
        elif not self._is_prefilled:
            run(session.preparing_call([], None, handling), stop=stop)
        self._is_prefilled = True
        return {question: self._probabilities[question] for question in questions}


def _offsets(frames: Sequence[Frame]) -> list[float]:
    """The model is told times from the window's start, so that an answer does not depend on a camera's uptime."""
    return [round(frame.time - frames[0].time, 3) for frame in frames]


class Window:
    """It never changes, so it can be asked about after the stream has moved on."""

    def __init__(self, prompt: WindowPrompt, frames: Sequence[Frame]) -> None:
        self._prompt = prompt
        self.number = frames[-1].number  # a newer window has a higher one
        self.video = prompt.video
        self.times = [frame.time for frame in frames]  # in seconds on the source's clock
        self.arrival = frames[-1].arrival  # of the newest frame, by `time.monotonic`

    def prefill(self, questions: Sequence[str], stop: threading.Event | None = None) -> dict[str, float]:
        """Returns each standing question's probability of yes. Nothing is computed twice."""
        return self._prompt.prefill(questions, stop)

    @overload
    def ask(self, question: str = ..., **options: Unpack[AnswerKeywords]) -> Answer: ...
    @overload
    def ask(self, question: list[str] | tuple[str, ...], **options: Unpack[AnswerKeywords]) -> list[Answer]: ...

    def ask(
        self, question: str | list[str] | tuple[str, ...] = QUESTION, **options: Unpack[AnswerKeywords]
    ) -> Answer | list[Answer]:
        """A list of questions gets independent answers, as one batch."""
        if isinstance(question, list | tuple):
            return run(*[self._call(each, options) for each in question])
        return run(self._call(question, options))[0]

    def stream(self, question: str = QUESTION, **options: Unpack[AnswerKeywords]) -> Stream:
        return Stream(self._call(question, options))

    def _call(self, question: str, options: AnswerKeywords) -> Call:
        check_keywords(options, AnswerKeywords)
        check_text("question", question)
        generation, timer, memory = GenerationOptions.among(options), Timer(), self._prompt.memory
        session, handling = self._prompt.sessions[0], memory.handling(question=question)
        messages = first_turn(question, session.options.system)
        (call,) = session.calls(messages, [generation], timer, options.get("on_progress"), handling)

        def end(_: Request, answer: Answer | None) -> None:
            if answer:
                memory.remember(question, answer)

        call.on_end, call.frame_times = end, self.times
        return call


class SlidingWindow:
    """For a model that encodes pictures in pairs, it moves a pair at a time. Else every pair would be new."""

    def __init__(self, memory: StreamMemory, options: WatchOptions) -> None:
        self._memory, self._fps = memory, options.fps
        self.step = min(memory.engine.target.family.pictures_per_frame, options.window)
        self.size = options.window + -options.window % self.step
        self._frames: list[Frame] = []
        self._prompts: deque[WindowPrompt] = deque(maxlen=2)  # the newest, and one that was looked ahead to

    def slide(self, frames: Sequence[Frame]) -> Window:
        self._frames = self._newest(frames)
        return self._window(self._frames)

    def look_ahead(self, frames: Sequence[Frame]) -> Window:
        """The window with frames that are too few to slide by."""
        return self._window(self._newest(frames))

    def _newest(self, frames: Sequence[Frame]) -> list[Frame]:
        """A dropped frame keeps its place, so a slow machine sees fewer frames and not older ones."""
        known = [*self._frames, *frames]
        known = [frame for frame in known if frame.run == known[-1].run]
        too_old = sum(frame.number <= known[-1].number - self.size for frame in known)
        first_whole_step = too_old + -too_old % self.step
        last_step = (len(known) - 1) // self.step * self.step
        return known[min(first_whole_step, last_step) :]

    def _window(self, frames: Sequence[Frame]) -> Window:
        prompt = next((prompt for prompt in self._prompts if prompt.serves(frames)), None)
        if not prompt:
            self._prompts.append(prompt := WindowPrompt(self._memory, frames, self._fps))
        return Window(prompt, frames)
