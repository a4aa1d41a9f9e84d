"""What a container says about its video is honoured: which part of a frame to show, and how long the last one stays."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from parallelvlm import load_video

from support.clips import CODEC_OPTIONS, colour_error, numbers, picture, remux, tagged, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LEFT, TOP, RIGHT, BOTTOM = 4, 16, 28, 8


def with_clean_aperture(data, width, height, across, down):
    """In the last track. The offsets are in half pixels."""
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, across, 2, down, 2)
    data, place = bytearray(data), data.rindex(b"trak")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = (data.rindex(kind) if kind == b"moov" else data.index(kind, place)) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4], "big") + len(box)).to_bytes(4, "big")
    return bytes(data[: start + 86] + box + data[start + 86 :])


def element(kind, content):
    return bytes.fromhex(kind) + (len(content) | 1 << 14).to_bytes(2, "big") + content


def with_video_fields(data, fields):
    """The one track of a Matroska file that has no index or checksums gets these in place of its own."""
    private = data.index(b"\x63\xa2")
    track = element("D7", b"\1") + element("83", b"\1") + element("86", b"V_MPEG4/ISO/AVC")
    track += data[private : private + 3 + (data[private + 2] & 0x7F)]
    track += element("E0", b"".join(element(kind, bytes([value])) for kind, value in fields.items()))
    clusters = data.index(b"\x1f\x43\xb6\x75")
    tracks = data.rindex(b"\x16\x54\xae\x6b", 0, clusters)
    return data[:tracks] + element("1654AE6B", element("AE", track)) + data[clusters:]


def framed(rgb):
    whole = np.full((TOP + rgb.shape[0] + BOTTOM, LEFT + rgb.shape[1] + RIGHT, 3), (255, 0, 255), np.uint8)
    whole[TOP:-BOTTOM, LEFT:-RIGHT] = rgb
    return av.VideoFrame.from_ndarray(whole)


def cropped_mov(folder, width, height, **options):
    data = write(folder / "a.mov", range(3), **options).read_bytes()
    return io.BytesIO(with_clean_aperture(data, width, height, LEFT - RIGHT, TOP - BOTTOM))


def cropped_mkv(folder, fields, **options):
    data = write(folder / "a.mkv", range(3), live="1", write_crc32="0", **options).read_bytes()
    return io.BytesIO(with_video_fields(data, fields))


MARGINS = {"54CC": LEFT, "54BB": TOP, "54DD": RIGHT, "54AA": BOTTOM}


def is_the_picture(video, size=(48, 64)):
    has_no_border = (video.frames[..., 0].astype(int) + video.frames[..., 2] - 2.0 * video.frames[..., 1]).max() < 300
    return (numbers(video), video.size, colour_error(video) < 12, has_no_border) == ([0, 1, 2], size, True, True)


def test_a_crop_is_honoured_before_scaling(tmp_path):
    mkv = cropped_mkv(tmp_path, {"B0": 96, "BA": 72} | MARGINS, store=framed)
    for file in (cropped_mov(tmp_path, 64, 48, store=framed), mkv):
        assert is_the_picture(load_video(file))
        assert is_the_picture(load_video(file, max_pixels=768), (24, 32))


def test_a_crop_comes_before_rotation_and_pixel_aspect(tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    mov = cropped_mov(tmp_path, 24, 64, store=lambda rgb: framed(np.rot90(rgb, -1)[:, ::2]), prepare=prepare)
    assert is_the_picture(load_video(mov))
    fields = {"B0": 64, "BA": 72, "54B0": 64, "54BA": 48} | MARGINS  # the display size is that of the cropped picture
    assert is_the_picture(load_video(cropped_mkv(tmp_path, fields, store=lambda rgb: framed(rgb[:, ::2]))))


def test_a_cropped_frame_keeps_its_colour_tags(tmp_path):
    def store(rgb):
        return framed(rgb).reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="JPEG")

    file = cropped_mov(tmp_path, 64, 48, store=store, prepare=tagged(colorspace=1, color_range=2))
    assert np.array_equal(load_video(file).frames, load_video(tmp_path / "a.mov").frames[:, TOP:-BOTTOM, LEFT:-RIGHT])


def test_the_crop_is_that_of_the_track_that_is_read(tmp_path):
    data = remux(tmp_path / "b.mov", write(tmp_path / "a.mov", range(3), store=framed), cover="track").read_bytes()
    assert is_the_picture(load_video(io.BytesIO(with_clean_aperture(data, 64, 48, LEFT - RIGHT, TOP - BOTTOM))))


def test_a_crop_that_is_impossible_or_already_made_is_ignored(tmp_path):
    assert is_the_picture(load_video(cropped_mov(tmp_path, 640, 48)))
    assert is_the_picture(load_video(cropped_mov(tmp_path, 0, 0)))
    assert is_the_picture(load_video(cropped_mkv(tmp_path, {"B0": 64, "BA": 56, "54AA": 8})))


def held(path, codec, options=None):
    """Thirty frames at ten a second, the last of which stays until 20 s."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, dict(options or CODEC_OPTIONS.get(codec, {})), width=64, height=48)
        packets = []
        for number in range(30):
            frame = av.VideoFrame.from_ndarray(picture(number))
            frame.pts, frame.time_base = number, Fraction(1, 10)
            packets += stream.encode(frame)
        packets += stream.encode()
        for packet in packets:
            packet.duration = 1
        max(packets, key=lambda packet: packet.pts).duration = 171
        container.mux(packets)
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.flv", "flv"), ("a.avi", "msmpeg4"), ("a.asf", "wmv2")],
)
def test_a_held_last_frame_has_its_duration(tmp_path, name, codec):
    video = load_video(held(tmp_path / name, codec), 2)
    assert (numbers(video), video.timestamps, video.duration) == ([0, 29], pytest.approx([0, 2.9]), pytest.approx(20))


def test_a_last_frame_that_only_the_headers_duration_holds(tmp_path):
    data = write(tmp_path / "a.mkv", range(30), write_crc32="0").read_bytes()
    longer = data.replace(b"\x44\x89\x88" + struct.pack(">d", 3000), b"\x44\x89\x88" + struct.pack(">d", 20_000))
    assert load_video(io.BytesIO(longer)).duration == pytest.approx(20)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mpeg4"), ("a.avi", "msmpeg4"), ("a.flv", "flv")])
def test_an_unfinished_download_is_not_a_held_frame(tmp_path, name, codec):
    data = write(tmp_path / name, range(200), codec).read_bytes()
    half = data[: len(data) * 2 // 3]
    for unfinished in (half, half.ljust(len(data), b"\0")):
        with pytest.warns(UserWarning, match="cut off|damaged|a break") as said:
            assert load_video(io.BytesIO(unfinished), 2).duration < 16
        assert "cut off" in str(said[0].message)
