"""Finds the frames of raw Motion JPEG, and tells it from a photo that has other pictures in its file.

FFmpeg's own search is misled by what recorders put between the frames, and it takes a photo's gain map for a frame.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO

from parallelvlm.video.cancelling import check_cancelled

START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN, APP1, APP2 = 0xD8, 0xD9, 0xDA, 0xE1, 0xE2
START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
PICTURE = re.compile(rb"\xff\xd8\xff")
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers and escaped bytes belong to the coded data
OPENING = re.compile(rb"(\0*|\s*(--|HTTP/|Content-)[\s -~]*)\xff\xd8\xff")  # padding, or a multipart stream's headers
MP4 = re.compile(rb"\0\0\0.ftyp", re.DOTALL)
PICTURE_COUNT = re.compile(rb"\x01\xb0\x04\0\x01\0\0\0(.)\0\0\0|\xb0\x01\0\x04\0\0\0\x01\0\0\0(.)", re.DOTALL)  # in MPF
SAMSUNG_TRAILER = b"SEFT"
MOST_UNLISTED = 3  # previews, depth maps and originals that a camera appends to a photo without listing them
FIRST_READ, LONGEST_READ = 1 << 8, 1 << 20


@dataclass
class _Picture:
    start: int
    end: int = 0
    pixels: int = 0
    has_scan: bool = False
    has_metadata: bool = False
    attachments: int = 0  # the pictures after it that it lists as its own, such as a gain map or the other eye's view

    def note(self, marker: int, segment: bytes) -> None:
        if marker in START_OF_FRAME:
            self.pixels = int.from_bytes(segment[1:3], "big") * int.from_bytes(segment[3:5], "big")
        elif marker == START_OF_SCAN:
            self.has_scan = True
        elif marker == APP1:
            self.has_metadata = True
            if b":Directory" in segment:  # Android's list in XMP, which begins with the photo itself
                self.attachments = max(self.attachments, segment.count(b"image/jpeg") - 1)
        elif marker == APP2 and segment.startswith(b"MPF\0") and (count := PICTURE_COUNT.search(segment)):
            self.attachments = max(self.attachments, ord(count[1] or count[2]) - 1)


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(max(count, 0))


def _find(file: BinaryIO, pattern: re.Pattern[bytes], start: int) -> int | None:
    """Where the pattern, of eight bytes at most, is next found."""
    count = FIRST_READ
    while True:
        check_cancelled()
        data = _read(file, start, count)
        if found := pattern.search(data):
            return start + found.start()
        if len(data) <= 8:
            return None
        start += len(data) - 8
        count = min(4 * count, LONGEST_READ)


def _picture_at(file: BinaryIO, start: int) -> _Picture:
    """Follows the segments by their lengths, since one may hold any bytes, such as a whole thumbnail."""
    picture, place = _Picture(start), start + 2
    while (found := _find(file, MARKER, place)) is not None:
        header = _read(file, found, 4)
        marker, length = header[1], int.from_bytes(header[2:], "big")
        if marker in (START_OF_IMAGE, END_OF_IMAGE):
            picture.end = found + 2 if marker == END_OF_IMAGE else found
            break
        segment, place = _read(file, found + 4, length - 2), found + 2 + length
        if PICTURE.search(segment) and not MARKER.search(_read(file, place, 4)):  # a false length leads past a picture
            picture.end = found
            break
        picture.note(marker, segment)
    else:
        picture.end = file.seek(0, io.SEEK_END)
    return picture


def _frames(file: BinaryIO) -> Iterator[_Picture]:
    place, attachments = 0, 0
    while (start := _find(file, PICTURE, place)) is not None:
        picture = _picture_at(file, start)
        place = picture.end
        if not (picture.has_scan and picture.pixels):
            continue
        if attachments and not picture.attachments:
            attachments -= 1
        else:
            attachments = picture.attachments
            yield picture


def is_mjpeg(file: BinaryIO) -> bool:
    """Whether the file is JPEG pictures one after another, and not one photo with what its camera appended."""
    if not OPENING.match(_read(file, 0, 1 << 12)):
        return False
    frames = list(islice(_frames(file), MOST_UNLISTED + 2))
    if len(frames) < 2:
        return False
    first, *others = frames
    if MP4.search(_read(file, first.end, min(others[0].start - first.end, LONGEST_READ))):  # a motion photo
        return False
    if len(others) > MOST_UNLISTED:
        return True
    if _read(file, file.seek(0, io.SEEK_END) - len(SAMSUNG_TRAILER), len(SAMSUNG_TRAILER)) == SAMSUNG_TRAILER:
        return False
    full_size = [other for other in others if other.pixels >= first.pixels]
    return len(full_size) > 1 or any(other.has_metadata == first.has_metadata for other in full_size)


class BareFrames:
    """The file's frames as a stream for FFmpeg, with nothing between them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._frames = file, _frames(file)
        self._place = self._end = 0

    def read(self, count: int) -> bytes:
        if self._place == self._end and (frame := next(self._frames, None)):
            self._place, self._end = frame.start, frame.end
        data = _read(self._file, self._place, min(count, self._end - self._place))
        self._place += len(data)
        return data
