"""What FFmpeg reads bytes from: a pipe, a recording that is still being written, or a caller's file object."""

import io
import os
import select
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from parallelvlm.video.container import open_container
from parallelvlm.video.source import Source

POLL_SECONDS = 0.1
FRESH_SECONDS = 5  # a file that was written this lately may have a recorder that this process cannot see
IDLE_SECONDS = 15  # a recording has ended if it has not grown for this long, and no process is writing it
HEADER_BYTES = 1 << 16


def _has_writer(path: Path) -> bool:
    """A recorder may keep half a minute of a quiet scene in its buffer."""
    real = str(path.resolve())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(file.path == real and getattr(file, "mode", "r") != "r" for file in process.open_files()):
                return True
    return False


def _states_its_length(path: Path) -> bool:
    """Which a recorder writes last. It raises if the file is no video."""
    source = Source(path)
    with open_container(source) as container:
        if "matroska" in container.format.name:
            return container.duration is not None
        is_fragmented = b"mvex" in source.head(HEADER_BYTES)
        return any(stream.frames for stream in container.streams.video) and not is_fragmented


def is_growing(path: Path) -> bool:
    """It may take a few seconds to tell, for a new file in a format that has no ending."""
    first = path.stat()
    if first.st_size and _states_its_length(path):
        return False
    if _has_writer(path):
        return True
    deadline = time.monotonic() + min(first.st_mtime + FRESH_SECONDS - time.time(), FRESH_SECONDS)
    while path.stat().st_size == first.st_size and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return path.stat().st_size != first.st_size


class GrowingFile:
    """Waits at its end for more."""

    def __init__(self, path: Path, file: BinaryIO, stop: threading.Event) -> None:
        self._path, self._file, self._stop = path, file, stop

    def read(self, count: int) -> bytes:
        deadline = time.monotonic() + IDLE_SECONDS
        while not (data := self._file.read(count)) and not self._stop.wait(POLL_SECONDS):
            if time.monotonic() > deadline:
                if not _has_writer(self._path):
                    return self._file.read(count)
                deadline = time.monotonic() + IDLE_SECONDS
        return data


class Pipe:
    """A read of it can be stopped."""

    def __init__(self, descriptor: int, stop: threading.Event) -> None:
        self._descriptor, self._stop = descriptor, stop

    def read(self, count: int) -> bytes:
        while not self._stop.is_set():
            if select.select([self._descriptor], [], [], POLL_SECONDS)[0]:
                return os.read(self._descriptor, count)
        return b""


class CallersFile:
    """Gives what has come so far, where a buffered `read` would wait for the whole count."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = getattr(file, "read1", file.read)


class SharedFile(io.RawIOBase):
    """One reader's own position in a file object that others read too."""

    def __init__(self, file: BinaryIO, lock: threading.Lock) -> None:
        self._file, self._lock, self._position = file, lock, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            self._file.seek(self._position)
            self._file.seek(offset, whence)
            self._position = self._file.tell()
        return self._position

    def read(self, count: int = -1) -> bytes:
        with self._lock:
            self._file.seek(self._position)
            data = self._file.read(count)
        self._position += len(data)
        return data
