"""A video's bytes. A path is a local file and nothing else."""

import hashlib
import io
import os
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from parallelvlm.errors import VideoError, system_reason
from parallelvlm.video.limits import check_file

VideoSource = str | os.PathLike[str] | BinaryIO
SPOOL_BYTES = 1 << 20
OPENING_BYTES = 1 << 16


class Identity(NamedTuple):
    """The identity of a file on disk, for as long as it is not changed."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Identity":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def can_seek(file: BinaryIO) -> bool:
    try:
        return file.seekable()
    except AttributeError:  # also from inside it, in a member of a streamed tar file
        return False


class Source:
    """It can be read many times over: a stream that cannot seek is first copied to a temporary file."""

    def __init__(self, given: VideoSource, is_fixed: bool = False) -> None:
        """With `is_fixed`, nobody will change a buffer in memory, so it is known by its hash."""
        self.identity: Identity | bytes | None = None
        if is_fixed and isinstance(given, io.BytesIO):
            self.identity = hashlib.sha256(given.getvalue()).digest()
        self.place: Path | BinaryIO
        if isinstance(given, str | os.PathLike):
            self.place = Path(os.path.expanduser(os.fsdecode(given)))  # noqa: PTH111 - Path's raises on "~clip.mp4"
            self.name = str(self.place) if str(self.place).isprintable() else repr(str(self.place))
            self._check_path(self.place, os.fsdecode(given))
        elif not hasattr(given, "read") or isinstance(getattr(given, "file", given), io.TextIOBase):
            raise VideoError(f"a video is a path, a binary file object or a Video; got {type(given).__name__}")
        elif getattr(given, "closed", False):
            raise VideoError("the video's file object is closed")
        else:
            self.name = name if isinstance(name := getattr(given, "name", None), str) else "the video"
            with self._reading():
                self.place = given if can_seek(given) else self._spool(given)
        with self.open() as file:
            self._opening = file.read(OPENING_BYTES)
            file.seek(0, io.SEEK_END)
            check_file(self.name, file.tell())
        self.is_array = self._opening.startswith(b"\x93NUMPY")

    def check_unchanged(self) -> None:
        """Frames are read later than their times are. Meanwhile a recording may grow, but not become another."""
        if not (isinstance(self.identity, Identity) and isinstance(self.place, Path)):
            return
        with suppress(FileNotFoundError):  # a reader that has it open goes on, and any other says that it is gone
            now = Identity.of(self.place.stat())
            if (now.size, now.modified) == (self.identity.size, self.identity.modified):
                return
            if now.size <= self.identity.size or self.head(len(self._opening)) != self._opening:
                raise VideoError(f"{self.name} changed while it was being read; ask again")

    def _check_path(self, path: Path, spelt: str) -> None:
        if "\0" in spelt or not spelt:
            raise VideoError(f"{spelt!r} is not a valid path")
        with self._reading():
            if "://" in spelt and not os.path.exists(path):  # noqa: PTH110 - Path's raises on long names
                raise VideoError(f"{spelt} is an address; download the video and give its path, or watch it")
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could block for ever, and a device has no end
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise VideoError(f"{self.name} is {kind}, not a file")
        self.identity = Identity.of(status)

    def _spool(self, stream: BinaryIO) -> BinaryIO:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
        weakref.finalize(self, copy.close)
        while piece := stream.read(SPOOL_BYTES):
            copy.write(piece)
            check_file(self.name, copy.tell())
        return copy

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            raise VideoError(f"cannot read {self.name}: {system_reason(error)}") from error

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """From the first byte. The caller's file object is left open."""
        with (
            self._reading(),
            self.place.open("rb") if isinstance(self.place, Path) else nullcontext(self.place) as file,
        ):
            file.seek(0)
            yield file

    def head(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(count)
