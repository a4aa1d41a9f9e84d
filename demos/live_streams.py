"""The Live tab's streams. A browser sends its own frames, and only that browser's session sees what comes of them."""

import base64
import io
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from PIL import Image

from parallelvlm import Event, Live, ParallelVLMError, VideoError
from parallelvlm.errors import OptionError, first_line
from parallelvlm.live.window import Window

MAX_QUESTIONS, MAX_QUESTION_LENGTH = 4, 200
MAX_FRAME_TEXT, MAX_FRAME_SIDE = 1 << 21, 1280
HISTORY_SECONDS, SHOWN_EVENTS = 60, 6
IDLE_SECONDS = 20  # a stream ends when its page has sent nothing for this long
SWEEP_SECONDS = 2


class Point(NamedTuple):
    time: float
    probabilities: Sequence[float]


def standing_questions(text: str | None) -> tuple[str, ...]:
    questions = tuple(dict.fromkeys(filter(None, map(str.strip, (text or "").splitlines()))))
    if len(questions) > MAX_QUESTIONS or any(len(question) > MAX_QUESTION_LENGTH for question in questions):
        raise OptionError(f"Give up to {MAX_QUESTIONS} standing questions, of up to {MAX_QUESTION_LENGTH} characters.")
    return questions


def decoded_frame(text: object) -> Image.Image:
    """From a JPEG in base64. Its size is checked before it is decoded."""
    with suppress(ValueError, OSError, Image.DecompressionBombError):
        if isinstance(text, str) and len(text) <= MAX_FRAME_TEXT:
            picture = Image.open(io.BytesIO(base64.b64decode(text)), formats=["JPEG"])
            if max(picture.size) <= MAX_FRAME_SIDE:
                return picture.convert("RGB")
    raise VideoError(f"A frame must be a JPEG of up to {MAX_FRAME_SIDE} pixels a side.")


class VisitorStream:
    def __init__(self, live: Live, questions: Sequence[str], made_with: Hashable) -> None:
        self.live, self.questions, self.made_with = live, questions, made_with
        self.window: Window | None = None  # the newest that is ready
        self.history: tuple[Point, ...] = ()
        self.events: deque[Event] = deque(maxlen=SHOWN_EVENTS)
        self.problem, self.last_seen = "", monotonic()
        self._observations = live.observations(questions)
        self._thread = threading.Thread(target=self._observe, name="demo-live", daemon=True)
        self._thread.start()

    def _observe(self) -> None:
        try:
            for window, probabilities, events in self._observations:
                now = Point(window.times[-1], list(probabilities.values()))
                self.history = (*(point for point in self.history if point.time >= now.time - HISTORY_SECONDS), now)
                self.events.extend(events)
                self.window = window
        except Exception as error:
            self.problem = str(error) if isinstance(error, ParallelVLMError) else first_line(error)

    def close(self) -> None:
        self.live.close()
        self._thread.join()


class LiveStreams:
    """At most `limit` at once, by session."""

    def __init__(self, limit: int) -> None:
        self._limit, self._streams = limit, dict[str, VisitorStream]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._sweep_until_closed, name="demo-live-sweep", daemon=True).start()

    def get(self, session: str) -> VisitorStream | None:
        return self._streams.get(session)

    def check_room(self, session: str) -> None:
        if session not in self._streams and len(self._streams) >= self._limit:
            raise ParallelVLMError(f"The server is watching as many streams as it can ({self._limit}). Try later.")

    def put(self, session: str, stream: VisitorStream) -> None:
        """Puts a stream in the place of that session's last one."""
        unwanted: VisitorStream | None = stream
        try:
            with self._lock:
                self.check_room(session)
                unwanted, self._streams[session] = self._streams.get(session), stream
        finally:
            if unwanted:
                unwanted.close()

    def end(self, session: str) -> None:
        if stream := self._streams.pop(session, None):
            stream.close()

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            for session, stream in list(self._streams.items()):
                if monotonic() - stream.last_seen > IDLE_SECONDS:
                    self.end(session)

    def close(self) -> None:
        self._closed.set()
        for session in list(self._streams):
            self.end(session)
