"""What is remembered for each visitor, within bounds."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from parallelvlm import Answer, Chat, Video, VideoSpecDecoder

MAX_VISITS = 1000


@dataclass
class Visit:
    """One browser tab. The model's thread writes it, and the page reads it."""

    path: str | None = None
    turns: list[tuple[str, Answer]] = field(default_factory=list)  # as shown: with those that were stopped
    chat: Chat | None = None  # holds the encoded video
    video: Video | None = None
    made_with: Hashable = None  # the settings that `chat` and `video` are for
    finder: tuple[Hashable, VideoSpecDecoder] | None = None  # likewise: its settings, and what holds the prefill
    uploads: set[str] = field(default_factory=set)
    stop: threading.Event = field(default_factory=threading.Event)


class Visits:
    """Only the `cached` most recent keep their encoded video. The others keep their turns, and encode it again."""

    def __init__(self, cached: int, uploads: Path) -> None:
        self._cached, self._uploads = cached, uploads
        self._visits: OrderedDict[str, Visit] = OrderedDict()
        self._lock = threading.RLock()
        self._examples: set[Path] = set()

    def spare_examples(self) -> None:
        """Gradio serves them from among the uploads. Call this before the first visitor comes."""
        self._examples = set(self._uploads.rglob("*"))

    def __getitem__(self, session: str) -> Visit:
        with self._lock:
            visit = self._visits.setdefault(session, Visit())
            self._visits.move_to_end(session)
            if len(self._visits) > MAX_VISITS:
                self.leave(next(iter(self._visits)))
            return visit

    def make_room(self, visit: Visit) -> None:
        """For this visit's video."""
        with self._lock:
            others = [other for other in self._visits.values() if (other.chat or other.finder) and other is not visit]
            for other in others[: max(0, len(others) + 1 - self._cached)]:
                other.chat = other.video = other.finder = None

    def leave(self, session: str) -> None:
        """Stops the visitor's work, and deletes their uploads. Gradio keeps one copy of equal files for everyone."""
        with self._lock:
            if visit := self._visits.pop(session, None):
                visit.stop.set()
                for path in map(Path, visit.uploads.difference(*(other.uploads for other in self._visits.values()))):
                    if path.resolve().is_relative_to(self._uploads) and path.resolve() not in self._examples:
                        with suppress(OSError):
                            path.unlink()
                            path.parent.rmdir()

    def close(self) -> None:
        with self._lock:
            for session in list(self._visits):
                self.leave(session)
