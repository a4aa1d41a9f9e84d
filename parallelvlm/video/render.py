"""Renders the clip that `parallelvlm ask` answers about when it is given none."""

import io
import math
from collections.abc import Iterable
from typing import BinaryIO

import av
from PIL import Image, ImageDraw

WIDTH, HEIGHT, RATE, SECONDS = 512, 288, 12, 4


def write_clip(file: BinaryIO, pictures: Iterable[Image.Image], rate: int) -> None:
    """Writes an MP4 with a codec that every build of FFmpeg has."""
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=rate, options={"qmax": "2"})
        for index, picture in enumerate(pictures):
            if index == 0:
                stream.width, stream.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))  # type: ignore[no-untyped-call]
        container.mux(stream.encode())


def _draw(progress: float) -> Image.Image:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 220, WIDTH, HEIGHT), "limegreen")
    draw.ellipse((30, 20, 94, 84), "yellow")
    draw.rectangle((424, 140, 446, 224), "saddlebrown")
    draw.ellipse((380, 56, 490, 160), "darkgreen")
    x, y = 50 + 300 * progress, 196 - 90 * abs(math.sin(2 * math.pi * progress))
    draw.ellipse((x - 30, y - 30, x + 30, y + 30), "red")
    return picture


def sample_clip() -> io.BytesIO:
    """A red ball bounces across the grass towards a tree, under a blue sky and a yellow sun."""
    file, count = io.BytesIO(), RATE * SECONDS
    write_clip(file, (_draw(index / (count - 1)) for index in range(count)), RATE)
    file.seek(0)
    return file
