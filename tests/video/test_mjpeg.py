"""JPEG pictures one after another are a video, and a photo with other pictures in its file is not."""

import io
import random

import pytest
from PIL import Image

from parallelvlm import load_video

from support.clips import numbers, picture, write

XMP = b"http://ns.adobe.com/xap/1.0/\0"
PART = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"


def jpeg(number, size=(64, 48), kind="JPEG", **options):
    Image.fromarray(picture(number)).resize(size).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def holding(marker, content, data):
    return data[:2] + bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2, "big") + content + data[2:]


def with_thumbnail(number):
    return holding(0xE1, Image.Exif().tobytes() + jpeg(99, (16, 12)), jpeg(number))


def mpo(number, *sizes):
    others = [Image.fromarray(picture(99)).resize(size) for size in sizes]
    return jpeg(number, kind="MPO", save_all=True, append_images=others)


STREAMS = {
    "zeros": lambda number: jpeg(number) + bytes(3),
    "blocks": lambda number: jpeg(number).ljust(1 << 16, b"\xff"),
    "noise": lambda number: jpeg(number) + random.Random(number).randbytes(3000),
    "false starts": lambda number: jpeg(number) + b"\xff\xd8\xff\xe0\x03\x00",
    "boundaries after": lambda number: jpeg(number) + b"\r\n" + PART,
    "multipart": lambda number: PART + jpeg(number) + b"\r\n",
    "http": lambda number: (b"\r\n" if number else b"HTTP/1.0 200 OK\r\n\r\n") + PART + with_thumbnail(number),
    "exif": lambda number: jpeg(number, exif=Image.Exif().tobytes()),
    "thumbnails": with_thumbnail,
    "markers in a comment": lambda number: holding(0xFE, b"\xff\xd9\xff\xd8\xff", jpeg(number)),
    "gain maps": lambda number: mpo(number, (16, 12)),
    "no end markers": lambda number: jpeg(number)[:-2],
    "progressive": lambda number: jpeg(number, progressive=True) + b"\n",
}


@pytest.mark.parametrize("count", [2, 12])
@pytest.mark.parametrize("name", STREAMS)
def test_every_frame_of_raw_mjpeg_is_read(name, count):
    file = io.BytesIO(b"".join(map(STREAMS[name], range(count))))
    with pytest.warns(UserWarning, match="no timestamps") as said:
        assert numbers(load_video(file, 99)) == list(range(count))
    assert len(said) == 1


@pytest.mark.filterwarnings("ignore:.*no timestamps")
def test_the_first_frame_may_differ_from_the_rest():
    rest = b"".join(jpeg(number) for number in range(1, 6))
    for first in (with_thumbnail(0), jpeg(0, (128, 96))):
        assert numbers(load_video(io.BytesIO(first + rest))) == list(range(6))


def listed_in_xmp(_):
    directory = b"<Container:Directory>" + 3 * b'<Container:Item Item:Mime="image/jpeg"/>'
    return holding(0xE1, XMP + directory, jpeg(5)) + with_thumbnail(6) + with_thumbnail(7)


PHOTOS = {
    "thumbnail": lambda _: with_thumbnail(5),
    "appended preview": lambda _: jpeg(5) + jpeg(6, (32, 24)),
    "markers in a comment": lambda _: holding(0xFE, jpeg(6) + jpeg(7), jpeg(5)),
    "gain map": lambda _: mpo(5, (16, 12)),
    "many views": lambda _: mpo(5, *[(64, 48)] * 6),
    "android portrait": listed_in_xmp,
    "unlisted original": lambda _: with_thumbnail(5) + jpeg(6) + jpeg(7, (16, 12)),
    "samsung portrait": lambda _: with_thumbnail(5) + b"DualShot_1" + with_thumbnail(6) + b"SEFH\0\0\0\0SEFT",
    "motion photo": lambda folder: jpeg(5) + write(folder / "a.mp4", range(9), "mjpeg", layout="yuvj420p").read_bytes(),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_is_one_frame_whatever_else_its_file_holds(tmp_path, name):
    video = load_video(io.BytesIO(PHOTOS[name](tmp_path)))
    assert (numbers(video), video.size) == ([5], (48, 64))
