"""What is remembered for each visitor, within bounds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from parallelvlm import Chat, Video, VideoSpecDecoder
from parallelvlm.demos.preparing import Preparation
from parallelvlm.demos.screen import Screen
from parallelvlm.demos.searching import Searchable
from parallelvlm.demos.settings import Settings
from parallelvlm.demos.tasks import Task
from parallelvlm.demos.views import Turn
from parallelvlm.speech import Transcript

MAX_VISITS = 1000
GRACE_SECONDS = 30 * 60  # how long a visit outlasts its connection and its last request
UNSEEN_SECONDS = 60  # how long a job goes on while no page shows it
SWEEP_SECONDS = 5


class OpenChat(NamedTuple):
    """A chat, which holds its encoded video, and what it was made from."""

    chat: Chat
    made_with: Hashable  # the file and the settings
    video: Video  # small copies of its frames
    select: str | None  # None if they are evenly spaced
    heard: Transcript | None
    notice: str = ""  # of a long wait for its encoding
    warnings: Sequence[str] = ()  # about its frames, until an answer has shown them


@dataclass
class Visit:
    """One browser tab. Its job's thread writes it, and the page reads it."""

    path: str | None = None
    subtitles: str | None = None
    screen: Screen = field(default_factory=Screen)  # as the last job left it
    task: Task | None = None  # a visitor has one at a time
    turns: list[Turn] = field(default_factory=list)  # as shown: with those that were stopped
    chat: OpenChat | None = None
    preparation: Preparation | None = None  # of that chat, ahead of a question
    finder: tuple[Hashable, VideoSpecDecoder] | None = None  # Locate's settings, and what holds its prefill
    searchable: Searchable | None = None
    answering: threading.Lock = field(default_factory=threading.Lock)
    connected: bool = True
    last_seen: float = 0.0

    def chat_key(self, path: str, settings: Settings) -> Hashable:
        return id(self), path, settings.of_chat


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

    def look(self, session: str) -> tuple[Screen, Task | None]:
        """Returns what the page is to draw now. Its job goes on for as long as a page keeps looking."""
        with self._lock:
            visit = self[session]
            if visit.task:
                visit.task.job.last_shown = monotonic()
            return visit.screen, visit.task

    def begin(self, visit: Visit, task: Task) -> bool:
        """False if the visitor has a job already."""
        with self._lock:
            visit.task = visit.task or task
            return visit.task is task

    def end(self, visit: Visit, task: Task) -> None:
        """Puts the task's result on the screen, unless the visitor has moved on."""
        screen = visit.screen.saying("Something went wrong in drawing the result.", problem=True)
        try:
            screen = task.ended(visit.screen)
        finally:
            with self._lock:
                if visit.task is task:
                    visit.task = None
                    if screen.refusal:
                        self.set_video(visit, None)
                    visit.screen = screen

    def refuse(self, visit: Visit, problem: str) -> None:
        """Says why a job was not begun."""
        with self._lock:
            visit.screen = visit.screen.saying(problem, problem=True)

    def clear(self, visit: Visit, screen: Screen) -> None:
        """Ends the job and the conversation, and leaves `screen`."""
        with self._lock:
            task, visit.task = visit.task, None
            visit.screen, visit.turns = screen, []
            self.set_preparation(visit, None)
            visit.chat = visit.finder = None
            if task:
                task.job.cancel()

    def set_preparation(self, visit: Visit, preparation: Preparation | None) -> None:
        with self._lock:
            if visit.preparation:
                visit.preparation.cancel()
            visit.preparation = preparation

    def make_room(self, visit: Visit) -> None:
        """Makes room in the cache for this visit's video."""
        with self._lock:
            for other in self._to_evict(visit, lambda other: other.chat or other.finder):
                self.set_preparation(other, None)
                other.chat = other.finder = None

    def has_room_to_prepare(self, visit: Visit) -> bool:
        """A mere upload takes the place of no chat that has been asked about."""
        with self._lock:
            others = self._to_evict(visit, lambda other: other.chat or other.finder)
            return not any(other.turns or other.finder or other.task for other in others)

    def keep_searchable(self, visit: Visit, path: str, searchable: Searchable) -> None:
        """Unless the visitor has moved on. These are counted apart, so that a search ends nobody's cached chat."""
        with self._lock:
            if visit.path == path:
                for other in self._to_evict(visit, lambda other: other.searchable):
                    other.searchable = None
                visit.searchable = searchable

    def _to_evict(self, visit: Visit, held_by: Callable[[Visit], object]) -> list[Visit]:
        """The least recent of the others that hold such a thing, so that `visit` can hold one within the limit."""
        others = [other for other in self._visits.values() if held_by(other) and other is not visit]
        return others[: max(0, len(others) + 1 - self._cached)]

    def set_video(self, visit: Visit, path: str | None) -> None:
        """Starts afresh, and deletes the upload before it. Subtitles that were added with no video are for the next."""
        with self._lock:
            self.clear(visit, Screen())
            before, visit.path = visit.path, path
            visit.searchable = None
            if before:
                self._delete(before)
                self.set_subtitles(visit, None)

    def set_subtitles(self, visit: Visit, path: str | None) -> None:
        with self._lock:
            before, visit.subtitles = visit.subtitles, path
            if before and before != path:
                self._delete(before)

    def _delete(self, path: str) -> None:
        """Unless a visit has it: Gradio keeps one copy of equal files for everyone."""
        upload = Path(path).resolve()
        is_used = any(path in (visit.path, visit.subtitles) for visit in self._visits.values())
        if not is_used and upload.is_relative_to(self._uploads) and upload not in self._examples:
            with suppress(OSError):
                upload.unlink()
                upload.parent.rmdir()

    def change_video(self, visit: Visit, path: str | None, reading: Task | None) -> bool:
        """False if it has that video already. An upload and a question that waited for it arrive together."""
        with self._lock:
            if path == visit.path:
                return False
            self.set_video(visit, path)
            visit.task = reading
            return True

    def resume(self, session: str, earlier: Sequence[str]) -> Visit:
        """A reloaded tab has a new session, which takes over its visit, job and all. `earlier` has the newest first.

        A duplicated tab looks the same, so the old session is left a copy that has no job and no encoded video.
        """
        with self._lock:
            old = next((name for name in earlier if name in self._visits), session)
            visit = self[old]
            if not self[session].path and visit.path and Path(visit.path).is_file():
                left = replace(visit, task=None, turns=list(visit.turns), chat=None, finder=None, searchable=None)
                left.preparation = None
                if visit.task or visit.preparation:
                    left.answering = threading.Lock()
                if visit.task:
                    left.screen = left.screen.saying("The work goes on in another tab.")
                self._visits[old] = left if visit.screen.player else Visit(connected=visit.connected)
                self._visits[session], visit.connected = visit, True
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
                elif visit.task and monotonic() - visit.task.job.last_shown > UNSEEN_SECONDS:
                    visit.task.job.problem = "Stopped, because this page was out of reach for too long."
                    visit.task.job.cancel()
                elif not visit.connected and monotonic() - visit.last_seen > UNSEEN_SECONDS:
                    self.set_preparation(visit, None)

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            self.sweep()

    def leave(self, session: str) -> None:
        """Stops the visitor's work, and deletes their uploads."""
        with self._lock:
            if visit := self._visits.pop(session, None):
                self.set_video(visit, None)
                self.set_subtitles(visit, None)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for session in list(self._visits):
                self.leave(session)
