"""What is remembered for each visitor, within bounds."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic

from parallelvlm import Answer, Chat, Video, VideoSpecDecoder
from parallelvlm.demos.job import Job

MAX_VISITS = 1000
GRACE_SECONDS = 30 * 60  # how long a visit outlasts its connection and its last request
SWEEP_SECONDS = 60


@dataclass
class Visit:
    """One browser tab. Its job's thread writes it, and the page reads it."""

    path: str | None = None
    player: str = ""  # HTML, once the file has proved to be readable
    preview: str = ""  # likewise, of its frames
    turns: list[tuple[str, Answer]] = field(default_factory=list)  # as shown: with those that were stopped
    chat: Chat | None = None  # holds the encoded video
    video: Video | None = None
    made_with: Hashable = None  # the settings that `chat` and `video` are for
    finder: tuple[Hashable, VideoSpecDecoder] | None = None  # likewise: its settings, and what holds the prefill
    job: Job | None = None  # a visitor has one at a time
    answering: threading.Lock = field(default_factory=threading.Lock)
    connected: bool = True
    last_seen: float = 0.0

    def clear(self) -> None:
        """Ends the job and the conversation."""
        if job := self.job:
            job.stop.set()
        self.job, self.turns, self.chat, self.video, self.finder = None, [], None, None, None


class Visits:
    """Only the `cached` most recent keep their encoded video. The others keep their turns, and encode it again."""

    def __init__(self, cached: int, uploads: Path) -> None:
        self._cached, self._uploads = cached, uploads
        self._visits: OrderedDict[str, Visit] = OrderedDict()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._examples: set[Path] = set()
        threading.Thread(target=self._sweep_until_closed, name="demo-sweep", daemon=True).start()

    def spare_examples(self) -> None:
        """Gradio serves them from among the uploads. Call this before the first visitor comes."""
        self._examples = set(self._uploads.rglob("*"))

    def __getitem__(self, session: str) -> Visit:
        with self._lock:
            visit = self._visits.setdefault(session, Visit())
            visit.last_seen = monotonic()
            self._visits.move_to_end(session)
            if len(self._visits) > MAX_VISITS:
                self.leave(next(iter(self._visits)))
            return visit

    def begin(self, visit: Visit, job: Job) -> bool:
        """False if the visitor has a job already."""
        with self._lock:
            visit.job = visit.job or job
            return visit.job is job

    def make_room(self, visit: Visit) -> None:
        """For this visit's video."""
        with self._lock:
            others = [other for other in self._visits.values() if (other.chat or other.finder) and other is not visit]
            for other in others[: max(0, len(others) + 1 - self._cached)]:
                other.chat = other.video = other.finder = None

    def set_video(self, visit: Visit, path: str | None) -> None:
        """Starts afresh, and deletes the upload before it. Gradio keeps one copy of equal files for everyone."""
        with self._lock:
            visit.clear()
            before, visit.path, visit.player, visit.preview = visit.path, path, "", ""
            if before and all(other.path != before for other in self._visits.values()):
                upload = Path(before).resolve()
                if upload.is_relative_to(self._uploads) and upload not in self._examples:
                    with suppress(OSError):
                        upload.unlink()
                        upload.parent.rmdir()

    def change_video(self, visit: Visit, path: str | None, reading: Job | None) -> bool:
        """False if it has that video already. An upload and a question that waited for it arrive together."""
        with self._lock:
            if path == visit.path:
                return False
            self.set_video(visit, path)
            visit.job = reading
            return True

    def resume(self, session: str, earlier: str) -> Visit:
        """A reloaded tab has a new session. It gets a copy of its visit, since a duplicated tab looks the same."""
        with self._lock:
            old = self._visits.get(earlier)
            if old and old.player and old.path and Path(old.path).is_file():
                new = self._visits[session] = replace(old, turns=list(old.turns), job=None, connected=True)
                old.chat = old.video = old.finder = None
                if old.job:  # which may yet add a turn to the chat
                    new.chat = new.video = None
            return self[session]

    def disconnect(self, session: str) -> None:
        """The tab was closed, or it is open and its connection broke. Only its later requests can tell which."""
        with self._lock:
            if visit := self._visits.get(session):
                visit.connected, visit.last_seen = False, monotonic()

    def sweep(self) -> None:
        with self._lock:
            for session, visit in list(self._visits.items()):
                if not visit.connected and monotonic() - visit.last_seen > GRACE_SECONDS:
                    self.leave(session)

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            self.sweep()

    def leave(self, session: str) -> None:
        """Stops the visitor's work, and deletes their upload."""
        with self._lock:
            if visit := self._visits.pop(session, None):
                self.set_video(visit, None)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for session in list(self._visits):
                self.leave(session)
