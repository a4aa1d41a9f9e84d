"""Reads from a stream's packets what a seek needs to know: which can start a decoder, and the headers in force there.

A container's keyframe flags can be false, and a header may be sent once, however far the pictures that need it are.
"""

import re
from collections.abc import Container, Iterator

START_CODE = b"\0\0\1"
NEXT_START_CODE = re.compile(START_CODE)
Slot = tuple[int, ...]  # a header replaces the one in its slot, and the first number is its place in a decoder's order


class Bitstream:
    """The bitstream of a codec whose packets are not looked into.

    Only its decoder can tell whether a keyframe is one.
    """

    is_parsed = False

    def __init__(self, extradata: bytes) -> None:
        self.allows_threads = True
        self._headers: dict[Slot, bytes] = {}
        self._carried: set[Slot] = set()
        self.restart(extradata)

    def read(self, data: memoryview) -> bool:
        """Takes each packet in order, and returns whether decoding can start at it."""
        self._carried.clear()
        return self._read(data)

    def is_bare_picture(self, data: memoryview) -> bool:
        """True if a glance shows that the packet has no header. Most have none, and a long file has millions."""
        return False

    def missing_headers(self) -> tuple[bytes, ...]:
        """What to put before the packet that was last read, for a decoder that has not seen the earlier ones."""
        if len(self._carried) == len(self._headers):
            return ()
        return tuple(self._headers[slot] for slot in sorted(self._headers, key=lambda slot: slot[0]))

    def restart(self, extradata: bytes) -> None:
        """The container has given new headers, which replace all that were in the packets."""
        self._headers.clear()
        self._carried.clear()

    def _read(self, data: memoryview) -> bool:
        return True

    def _keep(self, slot: Slot, header: bytes) -> None:
        earlier = self._headers.pop(slot, None)
        self._headers[slot] = earlier if earlier == header else header  # all keyframes share one copy
        self._carried.add(slot)


def start_coded(data: memoryview, picture_codes: Container[int]) -> Iterator[memoryview]:
    """The units between start codes, up to the first that is coded picture, whose end is not looked for."""
    found = NEXT_START_CODE.search(data)
    while found and (start := found.end()) < len(data):
        found = None if data[start] in picture_codes else NEXT_START_CODE.search(data, start + 1)
        yield data[start : found.start() if found else None]


class Mpeg2(Bitstream):
    """MPEG-1 too."""

    is_parsed = True
    PICTURE, SLICES, SEQUENCE, EXTENSION = 0, range(1, 0xB0), 0xB3, 0xB5
    LASTING_EXTENSIONS = (1, 2, 3)  # the sequence's, its colours, and quantiser matrices

    def _read(self, data: memoryview) -> bool:
        is_intra = False
        for unit in start_coded(data, self.SLICES):
            if len(unit) < 3:
                continue
            if unit[0] == self.PICTURE:
                is_intra = unit[2] >> 3 & 7 == 1
            elif unit[0] == self.SEQUENCE:
                self.restart(b"")
                self._keep((0,), START_CODE + unit)
            elif unit[0] == self.EXTENSION and unit[1] >> 4 in self.LASTING_EXTENSIONS:
                self._keep((unit[1] >> 4,), START_CODE + unit)
        return is_intra


class Mpeg4(Bitstream):
    """Its user data names the encoder, such as Xvid, whose arithmetic and faults the decoder then copies."""

    is_parsed = True
    LAYERS, SEQUENCE, USER_DATA, OBJECT, PICTURE = range(0x20, 0x30), 0xB0, 0xB2, 0xB5, 0xB6
    ENCODERS = (b"DivX", b"XviD", b"Lavc", b"FFmp", b"ffmp")
    _first_layer = b""

    def restart(self, extradata: bytes) -> None:
        super().restart(extradata)
        for unit in start_coded(memoryview(extradata), ()):
            if unit[0] in self.LAYERS:
                self._note_layer(unit)

    def _note_layer(self, unit: memoryview) -> None:
        layer = bytes(unit).rstrip(b"\0")
        self._first_layer = self._first_layer or layer
        self.allows_threads &= layer == self._first_layer  # FFmpeg gives new matrices to only one of its threads

    def _read(self, data: memoryview) -> bool:
        for unit in start_coded(data, (self.PICTURE,)):
            if unit[0] == self.PICTURE:
                return len(unit) > 1 and unit[1] >> 6 == 0  # intra
            if unit[0] in (self.SEQUENCE, self.OBJECT):
                self._keep((0, unit[0]), START_CODE + unit)
            elif unit[0] in self.LAYERS:
                self._note_layer(unit)
                self._keep((1,), START_CODE + unit)
            elif unit[0] == self.USER_DATA and (encoder := bytes(unit[1:5])) in self.ENCODERS:
                self._keep((2, *encoder), START_CODE + unit)
        return False


class Jpeg(Bitstream):
    """A frame may leave out the tables that an earlier one had."""

    is_parsed = True
    HUFFMAN_TABLES, START_OF_SCAN, QUANTISER_TABLES = 0xC4, 0xDA, 0xDB

    def _read(self, data: memoryview) -> bool:
        place = 2
        while place + 4 < len(data) and data[place] == 0xFF and (marker := data[place + 1]) != self.START_OF_SCAN:
            length = 2 + (data[place + 2] << 8 | data[place + 3])
            if marker in (self.HUFFMAN_TABLES, self.QUANTISER_TABLES):
                table = data[place + 4] & 0x1F
                self._keep((0, marker, table), bytes(data[place : place + length]))
            place += length
        return True
