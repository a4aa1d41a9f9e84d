"""An index's folder: its record, its tables and its locks. docs/formats.md describes the format.

Vectors are written first, and the catalog then says that they are there. A stop between the two leaves rows past the
catalog's mark, which the next run deletes before it goes on from that mark.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.index.catalog import Catalog, Content, Entry
from parallelvlm.index.vectors import VectorTable, import_lancedb
from parallelvlm.resuming.digests import Digests, sha256
from parallelvlm.system.storage import check_fields, read_record, reading, write_json, writing
from parallelvlm.video.source import OPENING_BYTES

FORMAT_VERSION = 1
RECORD = "parallelvlm-index.json"
REPAIR = "restore the index or make a new one"
CLAIM_FILES = 1024  # of each kind. Two names that share one only wait for each other


class Store:
    def __init__(self, folder: Path, create: bool) -> None:
        import_lancedb()
        self.folder, self._record_path = folder, folder / RECORD
        if not os.path.exists(self._record_path):  # noqa: PTH110 - Path's raises on long names
            self._begin(create)
        self.catalog = Catalog(folder / "catalog.sqlite")
        self.frames = VectorTable(folder / "vectors", "frames")
        self.speech = VectorTable(folder / "vectors", "speech")
        if not self.models():  # it is new, or a stop came before anything was added
            self.catalog.create()
        elif self.catalog.has_frames() and not len(self.frames):
            raise ParallelVLMError(f"{folder} has lost its vectors; {REPAIR}")

    def _begin(self, create: bool) -> None:
        if not create:
            raise OptionError(f"{self.folder} is not an index; make one with `parallelvlm index`")
        with writing(self.folder):
            names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
            if self._record_path.exists():  # another process has just made it
                return
            if self.folder.is_file() or not all(name.startswith(f"{RECORD}.") for name in names):
                raise OptionError(f"{self.folder} exists and is not an index; name a new or an empty folder")
            self.folder.mkdir(parents=True, exist_ok=True)
        with self.exclusive():
            if not self._record_path.exists():
                write_json(self._record_path, {"format_version": FORMAT_VERSION, "models": {}})

    def models(self) -> dict[str, Any]:
        """The index's models, by their roles. A model is recorded when it is first used."""
        record = read_record(self._record_path, FORMAT_VERSION, REPAIR)
        with reading(self._record_path, REPAIR):
            for model in record["models"].values():
                check_fields(model, {"name": str, "revision": str | None, "files": dict})
            return dict(record["models"])

    def record_model(self, role: str, model: dict[str, Any]) -> dict[str, Any]:
        """Returns the one that is recorded, which is `model` unless another was first."""
        if role not in self.models():
            with self.exclusive():
                write_json(
                    self._record_path, {"format_version": FORMAT_VERSION, "models": {role: model} | self.models()}
                )
        return dict(self.models()[role])

    @contextmanager
    def _locked(self, path: Path, waits: bool) -> Iterator[bool]:
        lock = FileLock(path)
        with writing(path), suppress(Timeout):
            lock.acquire(blocking=waits)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Around any write to the record or the vectors."""
        with self._locked(self.folder / f"{RECORD}.lock", waits=True):
            yield

    @contextmanager
    def claim(self, work: Path | int, waits: bool = True) -> Iterator[bool]:
        """Whether this caller now has a file or a video to itself. A process that dies loses its claims."""
        kind, number = ("video", work) if isinstance(work, int) else ("file", zlib.crc32(os.fsencode(work)))
        with self._locked(self.folder / "claims" / f"{kind}-{number % CLAIM_FILES}.lock", waits) as is_held:
            yield is_held

    @cached_property
    def digests(self) -> Digests:
        return Digests(self.folder, process=0)  # all append to one file, where a torn line costs only time

    def content(self, path: Path, size: int) -> Content:
        """The hashes of the first `size` bytes, which was all of the file a moment ago."""
        digest = self.digests.of([path])[0]
        if digest is None or path.stat().st_size != size:
            digest = sha256(path, size)
        return Content(digest, size, sha256(path, min(size, OPENING_BYTES)))

    def holds(self, path: Path, entry: Entry) -> bool:
        """Whether the file is there and is still that video, or a recording of it that has gone on."""
        try:
            if (size := path.stat().st_size) > entry.size:
                return sha256(path, min(entry.size, OPENING_BYTES)) == entry.opening_sha256
        except OSError:
            return False
        return size == entry.size and self.digests.of([path])[0] == entry.sha256

    def delete_unlinked(self) -> int:
        """Deletes the videos that no file holds any longer, and returns their number."""
        with self.exclusive():
            videos = self.catalog.retire_unlinked()
            for video in videos:
                for table in (self.frames, self.speech):
                    table.delete(video)
                    table.compact_if_due()
                self.catalog.delete(video)
        return len(videos)

    def free_space(self) -> None:
        with self.exclusive():
            for table in (self.frames, self.speech):
                table.compact(frees_all=True)
