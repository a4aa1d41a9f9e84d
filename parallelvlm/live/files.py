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

from parallelvlm.errors import VideoError, printable
from parallelvlm.video.container import open_container
from parallelvlm.video.source import Source

POLL_SECONDS = 0.1
FRESH_SECONDS = 5  # a file that was written this lately may have a recorder that this process cannot see
IDLE_SECONDS = 15  # a recording has ended if it has not grown for this long, and no process is writing it
HEADER_BYTES = 1 << 16


def _writers(path: Path) -> set[int]:
    """The processes that have it open for writing. A recorder may keep half a minute of a quiet scene in its buffer."""
    real, found = str(path.resolve()), set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(file.path == real and getattr(file, "mode", "r") != "r" for file in process.open_files()):
                found.add(process.pid)
    return found


def _states_its_length(path: Path) -> bool:
    """It raises if the file is no video."""
    source = Source(path)
    with open_container(source) as container:
        if "matroska" in container.format.name:
            return container.duration is not None
        is_fragmented = b"mvex" in source.head(HEADER_BYTES)
        return any(stream.frames for stream in container.streams.video) and not is_fragmented


def is_growing(path: Path) -> bool:
    """It may take a few seconds to tell, for a new file in a format that has no ending."""
    first, writers = path.stat(), _writers(path)
    if writers - {os.getpid()}:
        head = Source(path).head(HEADER_BYTES) if first.st_size else b""
        if head[4:8] == b"ftyp" and b"mdat" in head and b"moov" not in head:
            remedy = "record to .ts or .mkv, or with -movflags frag_keyframe+empty_moov"
            raise VideoError(f"{printable(path)} is an MP4 that cannot be read until it is finished; {remedy}")
        return True
    if first.st_size and _states_its_length(path):  # a caller may well hold its temporary file open
        return False
    deadline = time.monotonic() + min(first.st_mtime + FRESH_SECONDS - time.time(), FRESH_SECONDS)
    while not writers and path.stat().st_size == first.st_size and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return bool(writers) or path.stat().st_size != first.st_size


class GrowingFile:
    """Waits at its end for more."""

    def __init__(self, path: Path, file: BinaryIO, stop: threading.Event) -> None:
        self._path, self._file, self._stop = path, file, stop
        self.was_replaced = False

    def read(self, count: int) -> bytes:
        deadline = time.monotonic() + IDLE_SECONDS
        while not (self.was_replaced or self._stop.is_set()):
            if data := self._file.read(count):
                return data
            if time.monotonic() > deadline:
                if not _writers(self._path):
                    return self._file.read(count)
                deadline = time.monotonic() + IDLE_SECONDS
            self._stop.wait(POLL_SECONDS)
            with suppress(FileNotFoundError):
                now = self._path.stat()
                is_same = os.path.samestat(now, os.fstat(self._file.fileno()))
                self.was_replaced = not is_same or now.st_size < self._file.tell()
        return b""


class Pipe:
    """Gives what has come so far. Waiting for the system's own pipes can be stopped, and holds no buffer's lock."""

    def __init__(self, file: BinaryIO, stop: threading.Event) -> None:
        self._file, self._stop = file, stop
        self._can_select = isinstance(getattr(file, "raw", file), io.FileIO)

    def read(self, count: int) -> bytes:
        while not self._stop.is_set():
            if not self._can_select or select.select([self._file], [], [], POLL_SECONDS)[0]:
                return getattr(self._file, "read1", self._file.read)(count)
        return b""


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
