"""A sampled frame is the one that reading the file in order gives, and it is reached by seeking where that is sound."""

import random
import re
from functools import partial

import av
import pytest

from parallelvlm import load_video
from parallelvlm.video import container
from parallelvlm.video.index import index_packets
from parallelvlm.video.picture import Painter
from parallelvlm.video.source import Source

from support.streams import FLASH, SIZE, encoded, headers_once, holding, muxed, units, with_side_data, without_headers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # these files are intact


def x264(params):
    return {"x264-params": f"keyint=10:scenecut=0:{params}"}


def x265(params):
    return {"x265-params": f"log-level=none:pools=none:keyint=10:repeat-headers=1:{params}", "preset": "ultrafast"}


PLAIN_INTRA = x264("keyint=60:min-keyint=31:scenecut=40:bframes=0:ref=4")  # the frame after the flash is, but not IDR
CODECS = {  # the containers, and the settings that a part of the file may have
    "libx264": (
        ["mp4", "mkv", "ts", "flv", "nut", "avi"],
        [
            x264("bframes=0:cabac=0:qp=35"),
            x264("bframes=0:ref=1:cqm=jvt"),
            x264("bframes=3:b-adapt=0:ref=4"),
            x264("bframes=3:b-adapt=0:open-gop=1"),
            x264("bframes=0:intra-refresh=1"),
            x264("bframes=2:b-adapt=0:intra-refresh=1"),
            x264("bframes=2:interlaced=1:slices=2"),
            PLAIN_INTRA,
        ],
    ),
    "libx265": (
        ["mp4", "mkv", "ts"],
        [x265("open-gop=0:bframes=0"), x265("open-gop=1:signhide=1:sao=1"), x265("ctu=16:temporal-layers=2")],
    ),
    "mpeg4": (
        ["mov", "avi", "mkv", "ts"],
        [{"g": "10"}, {"g": "10", "mpeg_quant": "1"}, {"g": "10", "flags": "+qpel"}, {"g": "9", "bf": "2"}],
    ),
    "mpeg2video": (
        ["ts", "mov", "mkv", "vob"],
        [
            {"g": "10"},
            {
                "g": "9",
                "bf": "2",
            },
            {"g": "10", "flags": "+ildct+ilme"},
        ],
    ),
    "mjpeg": (["avi", "mov"], [{"qmin": "3", "qmax": "3"}, {"qmin": "20", "qmax": "20"}]),
    "libvpx": (["webm", "avi"], [{"g": "10", "deadline": "realtime"}]),
    "libvpx-vp9": (["webm", "mp4"], [{"g": "10", "deadline": "realtime", "cpu-used": "8"}]),
    "libsvtav1": (["mp4", "mkv"], [{"g": "10", "preset": "12", "svtav1-params": "lp=1"}]),
    "msmpeg4": (["avi", "mov"], [{"g": "10"}]),
    "ffv1": (["avi", "mkv"], [{"g": "10"}]),
    "qtrle": (["mov"], [{"g": "10"}]),
}
RESIZABLE = ("libx264", "libx265", "mpeg4", "mpeg2video", "mjpeg", "libvpx", "libvpx-vp9")


def in_order(path):
    """The frames by their numbers. FFmpeg may drop the last before a change of size."""
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        frames = list(file.decode(stream))
        assert not any(frame.is_corrupt for frame in frames)
        paint = Painter(frames[0], stream.codec_context, None, None)
        return {round((frame.time - frames[0].time) * 25): paint(frame) for frame in frames}


def wrong_frames(path, whole, **sampling):
    video = load_video(path, **sampling)
    numbers = [round(time * 25) for time in video.timestamps]
    return [number for number, frame in zip(numbers, video.frames, strict=True) if (frame != whole[number]).any()]


def random_file(folder, codec, chance):
    forms, settings = CODECS[codec]
    form, parts = chance.choice(forms), chance.choices(settings, k=chance.randint(1, 3))
    if form == "avi" and codec == "libx264":  # with B-frames it has no times to seek by
        parts = chance.choices(settings[:2], k=len(parts))
    packets, sends_headers_once = [], chance.random() < 0.7
    for options in parts:
        size = chance.choice([SIZE, (128, 96)]) if packets and codec in RESIZABLE else SIZE
        part = encoded(codec, options, range(len(packets), len(packets) + chance.randint(21, 35)), size)
        packets += headers_once(codec, part) if sends_headers_once else part
    false_flags = chance.choice([0, 1] if codec == "qtrle" else [0, 0, 0.2, 1])  # its decoder cannot tell them
    for packet in packets:
        packet.is_keyframe |= chance.random() < false_flags
    return muxed(folder / f"a.{form}", codec, parts[0], packets)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("codec", CODECS)
def test_a_sampled_frame_is_the_one_from_reading_in_order(tmp_path, monkeypatch, codec, seed):
    chance = random.Random(f"{codec} {seed}")
    path = random_file(tmp_path, codec, chance)
    cores = chance.choice([1, 2, 6])
    monkeypatch.setattr(container, "usable_cores", lambda: cores)
    whole = in_order(path)
    samplings = [{"num_frames": count} for count in (1, 2, chance.randint(3, 9))] + [{"fps": chance.uniform(1, 4)}]
    for _ in range(4):
        start, end = sorted(chance.choices(list(whole), k=2))
        samplings.append({"num_frames": chance.randint(1, 3), "start": start / 25, "end": end / 25 + 0.01})
    for sampling in samplings:
        assert wrong_frames(path, whole, **sampling) == [], sampling


@pytest.fixture
def decoded(monkeypatch):
    """Has an item for each packet that a decoder is given. There is one thread, which reads no further than it must."""
    sizes, real = [], container._decoder

    class Counting:
        def __init__(self, stream):
            vars(self)["codec"] = real(stream)

        def __getattr__(self, name):
            return getattr(self.codec, name)

        def __setattr__(self, name, value):
            setattr(self.codec, name, value)

        def decode(self, packet):
            sizes.extend([packet.size] if packet.size else [])
            return self.codec.decode(packet)

    monkeypatch.setattr(container, "_decoder", Counting)
    monkeypatch.setattr(container, "usable_cores", lambda: 1)
    return sizes


def flagged(packets, is_keyframe):
    for packet in packets:
        packet.is_keyframe |= is_keyframe(packet)
    return packets


def changing(codec, first, second):
    parts = encoded(codec, first, range(20)), encoded(codec, second, range(20, 60))
    return codec, first, [packet for part in parts for packet in headers_once(codec, part)]


def plain(codec, options, is_keyframe=lambda _: False):
    return codec, options, flagged(encoded(codec, options, range(60)), is_keyframe)


def old_x264():
    """Before version 151 it predicted lossless blocks in a way of its own, which a decoder copies."""
    codec, options, packets = plain("libx264", x264("qp=0:partitions=i8x8:subme=1"))
    packets[0] = holding(packets[0], re.sub(rb"x264 - core \d+", b"x264 - core 148", bytes(packets[0])))
    return codec, options, packets


def xvid():
    """It has an inverse transform of its own, and is named in the first packet alone."""
    codec, options, packets = plain("mpeg4", {"g": "10", "flags": "+bitexact"})
    *headers, picture = units(packets[0])
    packets[0] = holding(packets[0], b"".join([*headers, b"\0\0\1\xb2XviD0050", picture]))
    return codec, options, packets


def intra_without_a_recovery_point(references):
    codec, options, packets = plain("libx264", x264(f"bframes=0:open-gop=1:ref={references}"))
    return codec, options, [holding(p, b"\0" + b"".join(u for u in units(p) if u[3] != 6)) for p in packets]


def new_mpeg2_matrix():
    codec, options, packets = changing("mpeg2video", MPEG2[0], MPEG2[0])
    data = bytes(packets[20])  # the last bit of its sequence header says whether a matrix follows
    packets[20] = holding(packets[20], data[:11] + bytes([data[11] | 1, *[18] * 64]) + data[12:])
    return codec, options, packets


def new_extradata():
    codec, options, packets = changing("libx264", *CODECS["libx264"][1][:2])
    headers = b"".join(unit for unit in units(packets[20]) if unit[3] & 0x1F in (7, 8))
    packets[20] = without_headers(codec, packets[20])
    return codec, options, [*packets[:20], with_side_data(packets[20], "new_extradata", headers), *packets[21:]]


H264, HEVC, MPEG4, MPEG2, MJPEG = (settings for _, settings in list(CODECS.values())[:5])
SOUND_TO_SEEK = {
    **{f"b-frames.{form}": partial(plain, "libx264", H264[2]) for form in ("mp4", "mkv", "ts", "flv")},
    "open gop.mp4": partial(plain, "libx264", H264[3]),
    "one reference.mp4": partial(intra_without_a_recovery_point, 1),
    "open gop hevc.ts": partial(plain, "libx265", HEVC[1]),
    "vp9.webm": partial(plain, "libvpx-vp9", CODECS["libvpx-vp9"][1][0]),
    "qtrle.mov": partial(plain, "qtrle", {"g": "10"}),
    "new headers.mp4": partial(changing, "libx264", *H264[:2]),
    "new headers.ts": partial(changing, "libx264", *H264[:2]),
    "new headers hevc.mkv": partial(changing, "libx265", *HEVC[:2]),
    "new headers.avi": partial(changing, "mpeg4", MPEG4[0], MPEG4[2]),
    "new matrix.mov": new_mpeg2_matrix,
    "new tables.avi": partial(changing, "mjpeg", *MJPEG),
    "new extradata.flv": new_extradata,
    "new extradata.mp4": new_extradata,
    "old x264.mp4": old_x264,
    "xvid.avi": xvid,
    "no sync table.mov": partial(plain, "mpeg4", MPEG4[3], lambda _: True),
    "false flags.mkv": partial(plain, "libx264", H264[2], lambda _: True),
}


@pytest.mark.parametrize("name", SOUND_TO_SEEK)
def test_a_late_frame_is_right_and_costs_only_the_packets_near_it(tmp_path, decoded, name):
    path = muxed(tmp_path / name, *SOUND_TO_SEEK[name]())
    assert wrong_frames(path, in_order(path), num_frames=1, start=57 / 25) == []
    assert 0 < len(decoded) <= 20


def test_an_intra_picture_that_later_ones_may_refer_past_is_not_started_from(tmp_path):
    """In other containers, FFmpeg corrects the flag itself."""
    path = muxed(tmp_path / "a.nut", *plain("libx264", PLAIN_INTRA, lambda packet: packet.pts == FLASH + 1))
    with av.open(str(path)) as file:
        first, false = (packet.pts for packet in file.demux() if packet.is_keyframe)
    assert index_packets(Source(path)).keyframes.before(false) == first


def test_a_gradual_refresh_is_not_started_from(tmp_path):
    """x264's last one here leaves errors."""
    path = muxed(tmp_path / "a.mp4", "libx264", H264[4], encoded("libx264", H264[4], range(90)))
    assert wrong_frames(path, in_order(path), num_frames=2) == []


def test_threads_do_not_keep_old_mpeg4_matrices(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "usable_cores", lambda: 4)
    parts = encoded("mpeg4", MPEG4[0], range(20)) + encoded("mpeg4", MPEG4[1], range(20, 40))
    path = muxed(tmp_path / "a.mkv", "mpeg4", MPEG4[0], parts)
    assert wrong_frames(path, in_order(path), num_frames=40) == []


def test_damage_is_reported_if_reading_in_order_finds_it(tmp_path):
    codec, options, packets = plain("libx264", H264[0])
    packets[42] = holding(packets[42], bytes(packets[42])[: packets[42].size // 2])
    with pytest.warns(UserWarning, match="some frames are only partly right"):
        load_video(muxed(tmp_path / "a.mp4", codec, options, packets), 1, start=45 / 25, end=47 / 25)
