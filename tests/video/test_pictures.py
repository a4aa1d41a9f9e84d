"""A picture is read as a viewer shows it, whether it comes as a file or as a PIL image."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from parallelvlm import Video, VideoError, load_video
from parallelvlm.video import hdr

from support.clips import CODEC_OPTIONS, GREEN, RED, colour_error, hdr_frame, numbers, picture, tagged, write

QUARTERS = np.array([[RED, GREEN], [(40, 40, 200), (230, 230, 40)]], np.uint8)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def half_clear():
    """Opaque above, and clear over black below."""
    rgba = np.dstack([picture(0), np.full((48, 64), 255, np.uint8)])
    rgba[24:] = 0
    return Image.fromarray(rgba)


def given(path):
    with Image.open(path) as opened:
        return Video([opened]).frames


def test_a_tiled_heic_is_read_whole(tmp_path):
    whole = Image.fromarray(QUARTERS).resize((128, 128), Image.Resampling.NEAREST)
    pillow_heif.from_pillow(whole).save(tmp_path / "a.heic", tile_size=64, quality=90)
    frames = load_video(tmp_path / "a.heic").frames
    assert frames.shape == (1, 128, 128, 3)
    assert np.abs(frames[0, 32::64, 32::64].astype(int) - QUARTERS).max() < 8
    (tmp_path / "cut.heic").write_bytes((tmp_path / "a.heic").read_bytes()[:-100])
    with pytest.raises(VideoError, match=r"cut\.heic"):
        load_video(tmp_path / "cut.heic")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.avif"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, np.rot90), (2, np.fliplr)])
def test_a_turned_picture_is_upright_as_a_file_and_as_a_pil_image(tmp_path, name, orientation, stored):
    image = Image.fromarray(stored(picture(5))).convert("RGBA" if name == "a.tiff" else "RGB")
    image.save(tmp_path / name, exif=turned(orientation), **({} if name == "a.tiff" else {"quality": 95}))
    video = load_video(tmp_path / name)
    assert (video.size, numbers(video), colour_error(video) < 12) == ((48, 64), [5], True)
    assert np.array_equal(given(tmp_path / name), video.frames)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "RGBA") for name in ("a.png", "a.webp", "a.tiff", "a.avif", "a.gif", "a.jp2")),
        ("a.png", "LA"),
        ("a.png", "P"),
    ],
)
def test_what_is_clear_is_white_as_a_file_and_as_a_pil_image(tmp_path, name, mode):
    half_clear().convert(mode).save(tmp_path / name)
    frames = load_video(tmp_path / name).frames
    assert frames[0, 32:].min() == 255
    assert np.array_equal(given(tmp_path / name), frames)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.avif", "RGB"), ("a.bmp", "RGBA"), ("a.jp2", "CMYK")]
)
def test_a_file_has_the_pixels_of_its_pil_image(tmp_path, name, mode):
    half_clear().convert(mode).save(tmp_path / name)
    assert np.array_equal(given(tmp_path / name), load_video(tmp_path / name).frames)


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(Video([Image.fromarray(levels * 257)]).frames[0, ..., 0], levels)


def test_a_damaged_pil_image_is_named(tmp_path):
    Image.fromarray(picture(5)).save(tmp_path / "a.bmp")
    (tmp_path / "a.bmp").write_bytes((tmp_path / "a.bmp").read_bytes()[:999])
    with pytest.raises(VideoError, match=r"a\.bmp' is damaged"):
        given(tmp_path / "a.bmp")


@pytest.mark.parametrize("kind", ["jpeg", "png", "bmp"])
def test_pictures_one_after_another_are_a_video(kind):
    file = io.BytesIO()
    for number in range(3):
        Image.fromarray(picture(number)).save(part := io.BytesIO(), kind)
        file.write(part.getvalue())
    with pytest.warns(UserWarning, match="no timestamps"):
        assert numbers(load_video(file)) == [0, 1, 2]


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_hdr_avif_is_tone_mapped(mode):
    white = round(0.75 * 255)  # in HLG
    Image.new(mode, (64, 64), (white, white, white, 254)[: len(mode)]).save(file := io.BytesIO(), "avif", quality=100)
    ordinary = file.getvalue()
    colours = ordinary.index(b"colrnclx") + 8
    marked = ordinary[:colours] + struct.pack(">HH", 9, hdr.HLG) + ordinary[colours + 4 :]
    if mode == "RGB":  # FFmpeg reads this one, and goes by the AV1 stream's own tags
        marked = io.BytesIO()
        # Run by root, this encoder gives its thread real-time priority for good, so it gets a thread of its own.
        with ThreadPoolExecutor(1) as thread, av.open(marked, "w", "avif") as container:
            stream = container.add_stream("libsvtav1", 1, width=64, height=64, pix_fmt="yuv420p10le")
            tagged(color_trc=hdr.HLG, color_primaries=9)(stream)
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), white, np.uint8))
            container.mux(thread.submit(lambda: [*stream.encode(frame), *stream.encode()]).result())
        marked = marked.getvalue()
    assert abs(load_video(io.BytesIO(ordinary)).frames.mean() - white) < 3
    assert load_video(io.BytesIO(marked)).frames.min() > 235


@pytest.mark.parametrize(("transfer", "number"), [("pq", hdr.PQ), ("hlg", hdr.HLG)])
def test_tone_mapping_in_strips_leaves_no_seam(tmp_path, monkeypatch, transfer, number):
    prepare = tagged(color_trc=number, color_primaries=9, colorspace=9)
    path = write(
        tmp_path / "a.mkv",
        [0],
        "ffv1",
        layout="yuv420p10le",
        store=lambda rgb: hdr_frame(rgb, transfer),
        prepare=prepare,
    )
    whole = load_video(path)
    monkeypatch.setattr(hdr, "STRIP_PIXELS", 5 * 64)
    assert np.array_equal(load_video(path).frames, whole.frames)
    assert colour_error(whole) < 8


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_what_is_clear_in_a_webm_is_white(tmp_path, codec):
    with av.open(str(tmp_path / "a.webm"), "w") as container:
        stream = container.add_stream(codec, 10, CODEC_OPTIONS[codec] | {"auto-alt-ref": "0"})
        stream.width, stream.height, stream.pix_fmt = 64, 48, "yuva420p"
        for number in range(30):
            rgba = np.zeros((48, 64, 4), np.uint8)
            rgba[16:32, number : number + 16, 3] = 255  # a black square that moves
            frame = av.VideoFrame.from_ndarray(rgba, "rgba")
            frame.pts, frame.time_base = number, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    frames = load_video(tmp_path / "a.webm", 2).frames
    assert frames[:, :8].min() > 240
    assert (frames[:, 24, [8, 37], 0] > 128).tolist() == [[False, True], [True, False]]
