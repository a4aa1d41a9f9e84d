"""The SHA-256 of large files. A file is read again only if its size or its times have changed."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from parallelvlm.errors import ParallelVLMError
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech.written import subtitle_files
from parallelvlm.system.storage import append_json

# A file's times are coarse, by two seconds on FAT. A second write within one tick would leave them as they are.
TICK_SECONDS = 2
READERS = 4

Stamp = tuple[str, int, int, int]


def _stamp(path: Path) -> Stamp:
    """A file's size and times. They include ctime, which moves even when a copy puts the old mtime back."""
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sha256(path: Path, size: int = sys.maxsize) -> str:
    """The hash of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(min(1 << 20, size - file.tell())):
            digest.update(piece)
    return digest.hexdigest()


def quick_digest(path: Path) -> str | None:
    """A hash of a file's size and its first bytes. It is None if the file cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return f"{path.stat().st_size}-{hashlib.sha256(file.read(1 << 16)).hexdigest()[:16]}"
    return None


class VideoVersion(NamedTuple):
    """What each stored answer says of its video. Both are None if the video cannot be read."""

    video_digest: str | None  # the `quick_digest`, which is all that a line with no `video_sha256` has
    video_sha256: str | None


class Digests:
    """Each process notes what it has read in a file of its own in `folder`. Losing one costs only time."""

    def __init__(self, folder: Path, process: int) -> None:
        self._folder, self._own = folder, folder / f"{process}.digests"
        self._known: dict[Stamp, str] = {}
        self._videos: dict[Path, VideoVersion] = {}
        self._subtitles: dict[Path, str | None] = {}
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
                    with suppress(ParallelVLMError):  # a full disk is reported by a write that matters
                        append_json(self._own, [*stamp, digest])
                digests.append(digest)
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every file
        return digests

    def by_name(self, files: Mapping[str, Path]) -> dict[str, str | None]:
        return dict(zip(files, self.of(list(files.values())), strict=True))

    def subtitles(self, video: Path, speech: SpeechOptions) -> str | None:
        """A hash of the subtitle files that the options may take for a video, as they first were.

        None if there are none.
        """
        if video not in self._subtitles:
            files = {path.name: path for path in subtitle_files(video, speech)}
            self._subtitles[video] = (
                hashlib.sha256(json.dumps(self.by_name(files)).encode()).hexdigest() if files else None
            )
        return self._subtitles[video]

    def read_videos(self, paths: Iterable[Path]) -> None:
        """Reads several at a time, for `video`."""
        unread = sorted({path for path in paths if path not in self._videos})
        for path, digest in zip(unread, self.of(unread), strict=True):
            self._videos[path] = VideoVersion(quick_digest(path), digest)

    def video(self, path: Path) -> VideoVersion:
        """A video's hashes as they first were.

        Ask before decoding it, or an answer could pass for one about later bytes.
        """
        if path not in self._videos:
            self.read_videos([path])
        return self._videos[path]
