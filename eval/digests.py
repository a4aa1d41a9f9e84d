"""The SHA-256 of large files. A file is read again only if its size or its times have changed."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from parallelvlm.storage import append_json

# A file's times are coarse, by two seconds on FAT. A second write within one tick would leave them as they are.
TICK_SECONDS = 2
READERS = 4

Stamp = tuple[str, int, int, int]


def _stamp(path: Path) -> Stamp:
    """With ctime, which also moves when a copy puts the old mtime back."""
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


class Digests:
    """Each process notes what it has read in a file of its own in `folder`. Losing one costs only time."""

    def __init__(self, folder: Path, process: int) -> None:
        self._folder, self._own = folder, folder / f"{process}.digests"
        self._known: dict[Stamp, str] = {}
        self.reload()

    def reload(self) -> None:
        for path in self._folder.glob("*.digests"):
            with suppress(OSError):
                for line in path.read_bytes().splitlines():
                    with suppress(ValueError, TypeError):
                        name, size, modified, changed, digest = json.loads(line)
                        self._known[name, size, modified, changed] = digest

    def _read(self, path: Path) -> tuple[str | None, Stamp | None]:
        """The digest, and the stamp to note it under if it is new and can be trusted."""
        with suppress(OSError, ValueError):
            if path.is_file():
                if (stamp := _stamp(path)) in self._known:
                    return self._known[stamp], None
                settled, digest = abs(time.time() - stamp[-1] / 1e9) >= TICK_SECONDS, sha256(path)
                return digest, stamp if settled and stamp == _stamp(path) else None
        return None, None

    def of(self, paths: list[Path]) -> list[str | None]:
        """None for a file that cannot be read."""
        digests, pool = [], ThreadPoolExecutor(READERS)
        try:
            for digest, stamp in pool.map(self._read, paths):
                if digest and stamp:
                    self._known[stamp] = digest
                    append_json(self._own, [*stamp, digest])
                digests.append(digest)
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every file
        return digests
