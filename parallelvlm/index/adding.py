"""Brings an index up to date with some files. Any number of processes can do so at once, and they share the work."""

import json
import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from parallelvlm.answer import Cue, OnProgress, Progress
from parallelvlm.errors import Cancelled, VideoError, system_reason
from parallelvlm.index.catalog import Entry
from parallelvlm.index.embedders import Embedders
from parallelvlm.index.passages import passages_of
from parallelvlm.index.store import Store
from parallelvlm.options.speech import DEFAULT_SPEECH_MODEL, SpeechOptions
from parallelvlm.resuming.digests import sha256
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.speech.written import subtitle_files
from parallelvlm.video.source import Source
from parallelvlm.vision.scan import Scanner

FRAMES_PER_WRITE = 256  # the most that a stop can cost
SPEECH_SECONDS_PER_WRITE = 600


@dataclass
class Added:
    """What `VideoIndex.add` did with each file."""

    indexed: list[Path] = field(default_factory=list)
    unchanged: list[Path] = field(default_factory=list)  # or moved, copied, or indexed by another process meanwhile
    failed: dict[Path, str] = field(default_factory=dict)  # with the reason. The next `add` tries them again

    def __len__(self) -> int:
        return len(self.indexed) + len(self.unchanged) + len(self.failed)


class Adding:
    def __init__(
        self, store: Store, embedders: Embedders, speech: SpeechOptions, on_progress: OnProgress | None
    ) -> None:
        self._store, self._catalog, self._embedders = store, store.catalog, embedders
        self._speech, self._on_progress = speech, on_progress
        self._transcriber = Transcriber(embedders.device, embedders.hub)

    def _report(self, progress: Progress) -> None:
        if self._on_progress and self._on_progress(progress) is False:
            raise Cancelled("cancelled while indexing")

    def run(self, paths: Sequence[Path]) -> Added:
        """It passes over the files that others have claimed, and then waits for those, or takes them over."""
        added, left = Added(), list(paths)
        self._report(Progress("files", 0, len(paths)))
        for waits in (False, True):
            claimed = []
            for path in left:
                with self._store.claim(path, waits) as is_mine:
                    if is_mine:
                        self._add(path, added)
                        self._report(Progress("files", len(added), len(paths)))
                    else:
                        claimed.append(path)
            left = claimed
        self._store.delete_unlinked()  # only now, since a file's old content may have turned up under another name
        return added

    def _add(self, path: Path, added: Added) -> None:
        try:
            source = Source(path)
            with self._store.claim(video := self._identify(path, source)):
                was_scanned = self._scan(video, source)
                was_heard = self._listen(video, path)
        except VideoError as error:
            added.failed[path] = str(error) + f" ({path})" * (str(path) not in str(error))
            warnings.warn(added.failed[path], stacklevel=1)
        else:
            (added.indexed if was_scanned or was_heard else added.unchanged).append(path)

    def _identify(self, path: Path, source: Source) -> int:
        before = self._catalog.entry_at(path)
        try:
            content = self._store.content(path, path.stat().st_size)
            if before and before.sha256 == content.sha256:
                return before.id
            may_have_grown = before and before.size < content.size and self._catalog.files(before.id) == [path]
            grown_from = before.id if before and may_have_grown and sha256(path, before.size) == before.sha256 else None
        except OSError as error:
            raise VideoError(f"cannot read {path}: {system_reason(error)}") from error
        source.check_unchanged()
        return self._catalog.link(path, content, grown_from)

    def _entry(self, video: int) -> Entry:
        if entry := self._catalog.entry(video):
            return entry
        raise VideoError("a file vanished while it was being indexed")

    def _scan(self, video: int, source: Source) -> bool:
        """Returns whether there was anything to do."""
        if (entry := self._entry(video)).is_scanned:
            return False
        scanner = Scanner(self._embedders.frames, source, entry.scanned_until, on_progress=self._report)
        with self._store.exclusive():
            self._store.frames.delete(video, entry.scanned_until)
        latest = entry.scanned_until
        with closing(iter(scanner)) as frames:
            while part := list(islice(frames, FRAMES_PER_WRITE)):
                starts, ends, vectors = zip(*part, strict=True)
                latest = starts[-1]  # it is embedded again if the scan goes on, since it may then last longer
                with self._store.exclusive():
                    self._store.frames.append(video, starts, ends, np.stack(vectors))
                    self._catalog.note_scanned(video, latest, scanner.end, is_done=False)
                    self._store.frames.compact_if_due()
        self._catalog.note_scanned(video, latest, scanner.end, is_done=True)
        return True

    def _sidecars(self, path: Path) -> list[Path]:
        return subtitle_files(path, self._speech)

    def _subtitled_copy(self, entry: Entry, path: Path) -> Path:
        """Copies share one transcript, which is from the first that has subtitles beside it."""
        copies = (copy for copy in self._catalog.files(entry.id) if self._sidecars(copy))
        return next((copy for copy in copies if copy == path or self._store.holds(copy, entry)), path)

    def _listen(self, video: int, path: Path) -> bool:
        """Returns whether there was anything to do. A language or a model that is not named stays as it was."""
        if self._speech.transcript is None:
            return False
        entry = self._entry(video)
        path, before = self._subtitled_copy(entry, path), json.loads(entry.speech)
        speech: dict[str, Any] = {
            "subtitles": self._store.digests.of(self._sidecars(path)),
            "language": self._speech.language or before.get("language"),
            "model": str(self._speech.speech_model or before.get("model", DEFAULT_SPEECH_MODEL)),
        }
        if speech == before and entry.is_heard:
            return False
        model = None if speech["model"] == DEFAULT_SPEECH_MODEL else speech["model"]
        options, source = replace(self._speech, language=speech["language"], speech_model=model), Source(path)
        subtitles = self._transcriber.transcript(source, replace(options, transcript="subtitles"))
        if subtitles.problem and options.transcript == "subtitles":
            return False
        since = entry.heard_until if speech == before and subtitles.problem else 0
        self._catalog.forget_speech(video, since, json.dumps(speech))
        with self._store.exclusive():
            self._store.speech.delete(video, since)
        if subtitles.problem:
            self._transcribe(entry, source, options, since)
        else:
            self._write_speech(video, passages_of(subtitles), until=0, is_done=True)
        return True

    def _transcribe(self, entry: Entry, source: Source, options: SpeechOptions, since: float) -> None:
        while since < math.inf:
            until = since + SPEECH_SECONDS_PER_WRITE
            until = until if until < entry.duration else math.inf

            def report(progress: Progress, start: int = round(since)) -> None:
                done = start + progress.done
                self._report(Progress("speech", done, max(round(entry.duration), done)))

            heard = self._transcriber.transcript(source, options, (since, until), report)
            if heard.problem:
                raise VideoError(f"the frames of {source.name} are indexed, but not its speech: {heard.problem}")
            said = passages_of(cue._replace(start=max(cue.start, since)) for cue in heard)
            is_done = until == math.inf
            last_start = said[-1].start if said else since  # if the file grows, that sentence may go on
            self._write_speech(entry.id, said, last_start if is_done else until, is_done)
            since = until

    def _write_speech(self, video: int, said: Sequence[Cue], until: float, is_done: bool) -> None:
        vectors = self._embedders.text.embed([passage.text for passage in said]) if said else None
        with self._store.exclusive():
            if vectors is not None:
                self._store.speech.append(video, [each.start for each in said], [each.end for each in said], vectors)
            self._catalog.note_heard(video, said, until, is_done)
            self._store.speech.compact_if_due()
