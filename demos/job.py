"""One piece of work for the model, as the page sees it."""

import threading
from dataclasses import dataclass, field

from parallelvlm import Cancelled, Location, Progress, Video
from parallelvlm.demos.race import NamedRun

STAGES = {"vision": "Encoding frames", "prefill": "Reading the prompt", "decode": "Answering"}


@dataclass
class Job:
    """What there is to show so far."""

    stop: threading.Event = field(default_factory=threading.Event)
    stage: str = "Waiting for its turn"
    share: float | None = None  # of the stage
    video: Video | None = None  # once it has been read
    text: str = ""
    runs: tuple[NamedRun, ...] = ()
    location: Location | None = None
    problem: str = ""
    warnings: list[str] = field(default_factory=list)

    def report(self, stage: str, share: float | None = None) -> None:
        self.stage, self.share = stage, share
        if self.stop.is_set():
            raise Cancelled("stopped")

    def on_progress(self, progress: Progress) -> None:
        count = f": {progress.done} of {progress.total}" * (progress.stage == "vision")
        self.report(
            STAGES[progress.stage] + count, None if progress.stage == "decode" else progress.done / progress.total
        )
