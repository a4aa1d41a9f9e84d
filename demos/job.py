"""One piece of work for the model. It outlasts the connection of the page that asked for it."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic

from parallelvlm import Cancelled, Location, Progress, Stream, Video
from parallelvlm.answer import Cue
from parallelvlm.demos.race import NamedRun

STAGES = {
    "speech": "Transcribing",
    "scan": "Looking through the video",
    "vision": "Encoding frames",
    "prefill": "Reading the prompt",
    "decode": "Answering",
}


@dataclass
class Job:
    """What there is to show so far."""

    stop: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    future: Future[None] | None = None  # once it has been queued
    chat_key: Hashable = None  # of the chat that it needs, if it needs one
    last_shown: float = field(default_factory=monotonic)  # when a page last drew it
    stage: str = "Waiting for its turn"
    share: float | None = None  # of the stage
    notice: str = ""  # of a long wait, until it is over
    player_offset: float = 0  # the time that a player shows at the first frame
    video: Video | None = None  # small copies of the frames, once they have been read
    cues: tuple[Cue, ...] = ()  # all that is said, once it has been heard
    reasoning: str = ""
    text: str = ""
    runs: tuple[NamedRun, ...] = ()
    location: Location | None = None
    found: str = ""  # HTML of that location on the last frame
    hits: str = ""  # HTML
    problem: str = ""
    warnings: list[str] = field(default_factory=list)

    def cancel(self) -> None:
        """It leaves the queue at once. If it is running, it ends at its next report."""
        self.stop.set()
        if self.future:
            self.future.cancel()

    def report(self, stage: str, share: float | None = None) -> None:
        self.stage, self.share = stage, share
        if self.stop.is_set():
            raise Cancelled("stopped")

    def on_progress(self, progress: Progress) -> None:
        if progress.stage == "decode":
            self.notice = ""
        count = f": {progress.done} of {progress.total}" * (progress.stage == "vision")
        share = None if progress.stage == "decode" else progress.done / max(progress.total, 1)
        self.report(STAGES[progress.stage] + count, share)

    def take(self, stream: Stream) -> None:
        """Reads an answer to its end."""
        for piece in stream.reasoning_pieces():
            self.reasoning += piece
        for piece in stream:
            self.text += piece
