"""A video's bytes. A path is a local file and nothing else."""

import io
import os
import stat
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from parallelvlm.errors import VideoError
from parallelvlm.video.limits import check_file

VideoSource = str | os.PathLike[str] | BinaryIO
SPOOL_BYTES = 1 << 20


def _can_seek(file: BinaryIO) -> bool:
    try:
        return file.seekable()
    except AttributeError:  # also from inside it, in a member of a streamed tar file
        return False


class Source:
    """It can be read many times over: a stream that cannot seek is first copied to a temporary file."""

    def __init__(self, given: VideoSource) -> None:
        self.identity: Hashable = None  # of a file on disk, for as long as it is not changed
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
                self.place = given if _can_seek(given) else self._spool(given)
        with self.open() as file:
            file.seek(0, io.SEEK_END)
            check_file(self.name, file.tell())

    def _check_path(self, path: Path, spelt: str) -> None:
        if "\0" in spelt or not spelt:
            raise VideoError(f"{spelt!r} is not a valid path")
        with self._reading():
            if "://" in spelt and not path.exists():
                raise VideoError(f"{spelt} is an address; download the video and give its path")
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could block for ever, and a device has no end
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise VideoError(f"{self.name} is {kind}, not a file")
        self.identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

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
            raise VideoError(
                f"cannot read {self.name}: {(getattr(error, 'strerror', None) or str(error)).lower()}"
            ) from error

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
