"""Walks the nested parts of MP4 and Matroska files, for what their headers say and PyAV does not pass on."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from parallelvlm.video.cancelling import check_cancelled

MATROSKA_SEGMENT = bytes.fromhex("18538067")


class Box(NamedTuple):
    """An MP4 box or a Matroska element. Its content lies from `start` to `end`."""

    kind: bytes
    start: int
    end: int

    @classmethod
    def whole(cls, file: BinaryIO) -> "Box":
        return cls(b"", 0, file.seek(0, io.SEEK_END))

    def head(self, file: BinaryIO, count: int) -> bytes:
        file.seek(self.start)
        return file.read(max(min(count, self.end - self.start), 0))

    def after(self, count: int) -> "Box":
        return self._replace(start=self.start + count)


Children = Callable[[BinaryIO, Box], Iterator[Box]]


def mp4_children(file: BinaryIO, parent: Box) -> Iterator[Box]:
    while len(header := parent.head(file, 16)) >= 8:
        check_cancelled()
        size, header_size = int.from_bytes(header[:4], "big"), 8
        if size == 1:
            size, header_size = int.from_bytes(header[8:], "big"), 16
        size = size or parent.end - parent.start
        if not header_size <= size <= parent.end - parent.start:
            return
        yield Box(header[4:8], parent.start + header_size, parent.start + size)
        parent = parent.after(size)


def matroska_children(file: BinaryIO, parent: Box) -> Iterator[Box]:
    """One whose size is unknown, or that was cut off, ends past its parent."""
    while len(header := parent.head(file, 12)) >= 2:
        check_cancelled()
        kind = header[: 9 - header[0].bit_length()]  # leading zeros give the length of both numbers
        rest = header[len(kind) :]
        if len(kind) > 4 or not rest or not rest[0]:
            return
        length = 9 - rest[0].bit_length()
        largest = (1 << 7 * length) - 1
        size = int.from_bytes(rest[:length], "big") & largest
        start = parent.start + len(kind) + length
        yield (child := Box(kind, start, parent.end + 1 if size == largest else min(start + size, parent.end + 1)))
        parent = parent._replace(start=child.end)


def find(file: BinaryIO, children: Children, parent: Box, *path: bytes) -> Iterator[Box]:
    """All that are reached by those kinds in turn."""
    for child in children(file, parent):
        if child.kind == path[0]:
            yield from find(file, children, child, *path[1:]) if path[1:] else [child]
