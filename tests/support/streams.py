"""Intact video files that mislead a seek, made packet by packet."""

import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

TICK = Fraction(1, 25)
SIZE = (96, 64)
FLASH = 20  # the one frame that shows something else
TEXTURE = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8).repeat(4, 0).repeat(4, 1)
LAYOUTS = {"mjpeg": "yuvj420p", "qtrle": "rgb24"}
IS_HEADER = {  # by the byte after a start code
    "libx264": lambda byte: byte & 0x1F in (7, 8),
    "libx265": lambda byte: byte >> 1 in (32, 33, 34),
    "mpeg4": lambda byte: byte < 0x30 or byte in (0xB0, 0xB2, 0xB5),
}


def scene(number, size):
    """A texture that drifts, under a patch that comes back, so that pictures are built from several others."""
    width, height = size
    drift = number + 77 * (number == FLASH)
    rgb = TEXTURE[drift % 128 :, drift % 256 :][:height, :width].copy()
    rgb[8:40, 8:40] = TEXTURE[-32:, 32 * (number % 3) :][:, :32]
    return av.VideoFrame.from_ndarray(rgb)


def encoded(codec, options, numbers, size=SIZE):
    """Packets that hold their own headers."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height = size
    encoder.pix_fmt, encoder.time_base, encoder.framerate = LAYOUTS.get(codec, "yuv420p"), TICK, 1 / TICK
    encoder.options, encoder.thread_count = dict(options), 1

    def encode():
        for number in numbers:
            frame = scene(number, size)
            frame.pts, frame.time_base = number, TICK
            yield from encoder.encode(frame)
        yield from encoder.encode()

    with ThreadPoolExecutor(1) as thread:  # run by root, SVT-AV1 gives its thread real-time priority for good
        return thread.submit(list, encode()).result()


def holding(packet, data):
    edited = av.Packet(len(data))
    edited.update(data)
    edited.pts, edited.is_keyframe = packet.pts, packet.is_keyframe
    return edited


def with_side_data(packet, kind, data):
    side_data = av.packet.PacketSideData(av.packet.packet_sidedata_type_from_literal(kind), len(data))
    side_data.update(data)
    packet.set_sidedata(side_data)
    return packet


def units(packet):
    """Each begins with its start code."""
    return [b"\0\0\1" + unit for unit in re.split(b"\0\0\1", bytes(packet))[1:]]


def without_headers(codec, packet):
    data = bytes(packet)
    if codec == "mjpeg":
        return holding(packet, re.sub(rb"\xff\xdb\0\x43.{65}", b"", data, flags=re.DOTALL))
    if codec == "mpeg2video":
        return holding(packet, data[re.search(b"\0\0\1[\xb8\0]", data).start() :])
    if codec == "libsvtav1":  # a temporal delimiter, and then a sequence header with a length of one byte
        return holding(packet, data[:2] + data[4 + data[3] :]) if data[2] >> 3 == 1 else packet
    if codec not in IS_HEADER:
        return packet
    lead = b"" if codec == "mpeg4" else b"\0"
    return holding(packet, lead + b"".join(unit for unit in units(packet) if not IS_HEADER[codec](unit[3])))


def headers_once(codec, packets):
    return [packets[0], *(without_headers(codec, packet) for packet in packets[1:])]


def muxed(path, codec, options, packets, size=SIZE):
    """The container's own headers are those that `options` give."""
    with ThreadPoolExecutor(1) as thread, av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 1 / TICK, dict(options))
        stream.width, stream.height = size
        stream.pix_fmt = LAYOUTS.get(codec, "yuv420p")
        thread.submit(container.start_encoding).result()
        delay = max(number - packet.pts for number, packet in enumerate(packets))
        for number, packet in enumerate(packets):
            packet.dts, packet.duration, packet.time_base, packet.stream = number - delay, 1, TICK, stream
            container.mux(packet)
    return path
