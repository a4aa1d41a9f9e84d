"""The bitstreams of H.264 and HEVC, which are made of NAL units."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress

from parallelvlm.video.bitstream import START_CODE, Bitstream, Slot, start_coded

LONG_START_CODE = b"\0" + START_CODE
SEI_HEADER = re.compile(rb"(\xff*[^\xff])(\xff*[^\xff])")  # a message's kind and size, each the sum of its bytes


def _unescaped(unit: memoryview) -> bytes:
    return bytes(unit).replace(b"\0\0\3", b"\0\0")


class _Bits:
    """Raises `EOFError` if the next number is not there."""

    def __init__(self, unit: memoryview) -> None:
        data = _unescaped(unit[:1024])
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def fixed(self, count: int) -> int:
        if count > self._left:
            raise EOFError
        self._left -= count
        taken = self._value >> self._left
        self._value -= taken << self._left
        return taken

    def golomb(self) -> int:
        zeros = self._left - self._value.bit_length()
        if zeros > 31:
            raise EOFError
        return self.fixed(2 * zeros + 1) - 1

    def signed_golomb(self) -> int:
        code = self.golomb()
        return (code + 1) // 2 if code % 2 else -code // 2


class _NalStream(Bitstream):
    is_parsed = True
    SLICE_BYTES: Container[int]  # the first bytes of units that are coded picture
    LENGTH_SIZE_AT: int  # in the extradata
    _length_size = 0  # of the number before each unit; none if there are start codes in its place
    _has_start_codes = True

    def restart(self, extradata: bytes) -> None:
        super().restart(extradata)
        if len(extradata) > self.LENGTH_SIZE_AT and not extradata.startswith((START_CODE, LONG_START_CODE)):
            self._length_size = (extradata[self.LENGTH_SIZE_AT] & 3) + 1

    def is_bare_picture(self, data: memoryview) -> bool:
        lead = self._length_size
        is_one_unit = 0 < lead < len(data) and lead + int.from_bytes(data[:lead], "big") == len(data)
        return is_one_unit and data[lead] in self.SLICE_BYTES

    def _units(self, data: memoryview) -> Iterator[memoryview]:
        self._has_start_codes = not self._length_size or data[:4] == LONG_START_CODE
        if self._has_start_codes:
            yield from start_coded(data, self.SLICE_BYTES)
            return
        end = 0
        while (start := end + self._length_size) < len(data):
            end = start + int.from_bytes(data[end:start], "big")
            if end == start:  # padding
                return
            yield data[start:end]

    def _keep_unit(self, slot: Slot, unit: memoryview) -> None:
        lead = LONG_START_CODE if self._has_start_codes else len(unit).to_bytes(self._length_size, "big")
        self._keep(slot, lead + unit)


class H264(_NalStream):
    """An intra picture is no place to start unless it is IDR or a recovery point: later ones may refer past it.

    Nor is the start of a gradual refresh. x264 calls those exact, but errors can outlast them.
    """

    SLICE, IDR, SEI, SPS, PPS = 1, 5, 6, 7, 8
    SLICE_BYTES = frozenset(byte for byte in range(128) if byte & 0x1F in (1, 5))
    LENGTH_SIZE_AT = 4
    INTRA_SLICES = (2, 7)
    RECOVERY_POINT = 6  # a kind of SEI message
    HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)

    def restart(self, extradata: bytes) -> None:
        super().restart(extradata)
        self._reference_counts: dict[int, int] = {}  # the most pictures that a decoder holds, by SPS
        data = memoryview(extradata)
        units = [data[8:]] if self._length_size else start_coded(data, ())
        for unit in units:
            if unit and unit[0] & 0x1F == self.SPS:
                with suppress(EOFError):
                    self._read_sps(unit)

    def _read(self, data: memoryview) -> bool:
        first_slice, messages = None, []
        for unit in self._units(data):
            kind = unit[0] & 0x1F
            if kind in (self.SLICE, self.IDR):
                first_slice = first_slice or unit
            elif kind == self.SEI:
                messages.append(payload := _unescaped(unit[1:]))
                if b"x264 - core" in payload:  # the decoder copies the faults of old versions
                    self._keep_unit((2,), unit)
            elif kind in (self.SPS, self.PPS):
                with suppress(EOFError):
                    slot = (0, self._read_sps(unit)) if kind == self.SPS else (1, _Bits(unit[1:]).golomb() % 256)
                    self._keep_unit(slot, unit)
        if first_slice is None or not first_slice[0] >> 5:  # no picture is built from it
            return False
        if first_slice[0] & 0x1F == self.IDR:
            return True
        holds_one_picture = max(self._reference_counts.values(), default=2) <= 1
        return (holds_one_picture or any(map(self._recovers_at_once, messages))) and self._is_intra(first_slice)

    def _is_intra(self, first_slice: memoryview) -> bool:
        with suppress(EOFError):
            header = _Bits(first_slice[1:9])
            header.golomb()  # the first macroblock
            return header.golomb() in self.INTRA_SLICES
        return False

    def _recovers_at_once(self, messages: bytes) -> bool:
        place = 0
        while header := SEI_HEADER.match(messages, place):
            kind, size = sum(header[1]), sum(header[2])
            if kind == self.RECOVERY_POINT:  # it begins with a count of frames, in which a set bit is zero
                return messages[header.end() : header.end() + 1] >= b"\x80"
            place = header.end() + size
        return False

    def _read_sps(self, unit: memoryview) -> int:
        """Notes its `max_num_ref_frames`, which is past many fields of no fixed size. Returns its id."""
        bits = _Bits(unit[1:])
        profile = bits.fixed(24) >> 16
        number = bits.golomb() % 32
        if profile in self.HIGH_PROFILES:
            is_444 = bits.golomb() == 3
            bits.fixed(is_444)  # separate colour planes
            bits.golomb()  # luma depth
            bits.golomb()  # chroma depth
            if bits.fixed(2) & 1:
                _skip_scaling_lists(bits, 12 if is_444 else 8)
        bits.golomb()  # the bits of a frame's number
        order_type = bits.golomb()
        if order_type == 0:
            bits.golomb()
        elif order_type == 1:
            bits.fixed(1)
            bits.golomb()
            bits.golomb()
            for _ in range(bits.golomb()):
                bits.golomb()
        self._reference_counts[number] = bits.golomb()
        return number


def _skip_scaling_lists(bits: _Bits, count: int) -> None:
    for number in range(count):
        if bits.fixed(1):
            scale = 8
            for _ in range(16 if number < 6 else 64):
                scale = (scale + bits.signed_golomb()) % 256
                if not scale:
                    break


class Hevc(_NalStream):
    SLICES, RANDOM_ACCESS, VPS, SPS, PPS = range(32), range(16, 22), 32, 33, 34
    SLICE_BYTES = range(64)
    LENGTH_SIZE_AT = 21

    def _read(self, data: memoryview) -> bool:
        first_slice = None
        for unit in self._units(data):
            kind = unit[0] >> 1
            if kind in self.SLICES and first_slice is None:
                first_slice = kind
            elif kind in (self.VPS, self.SPS, self.PPS):
                with suppress(EOFError):
                    bits = _Bits(unit)
                    layer = bits.fixed(16) >> 3 & 0x3F
                    self._keep_unit((kind, layer, 0 if layer else self._id(kind, bits) % 64), unit)
        return first_slice in self.RANDOM_ACCESS

    def _id(self, kind: int, bits: _Bits) -> int:
        if kind == self.VPS:
            return bits.fixed(4)
        if kind == self.SPS:  # it comes after the profile and level of the stream, and of each temporal sub-layer
            sub_layers = bits.fixed(8) >> 1 & 7
            bits.fixed(96)
            stated = [(bits.fixed(1), bits.fixed(1)) for _ in range(8 if sub_layers else 0)]
            bits.fixed(sum(88 * has_profile + 8 * has_level for has_profile, has_level in stated[:sub_layers]))
        return bits.golomb()
