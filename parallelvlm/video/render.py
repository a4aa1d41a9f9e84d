"""Renders small clips: the sample that `parallelvlm ask` answers about, and shapes that do known things."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

import av
from PIL import Image, ImageDraw

WIDTH, HEIGHT, RATE, SECONDS = 512, 288, 12, 4


def write_clip(file: BinaryIO, pictures: Iterable[Image.Image], rate: int, codec: str = "mpeg4") -> None:
    """Writes an MP4. Every build of FFmpeg has the default codec; a browser needs libx264, if that is there."""
    codec = codec if codec in av.codecs_available else "mpeg4"
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(codec, rate=rate, options={"qmax": "2"} if codec == "mpeg4" else {})
        assert isinstance(stream, av.VideoStream)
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


def _clip(draw: Callable[[float], Image.Image], codec: str, seconds: int = SECONDS) -> io.BytesIO:
    file, count = io.BytesIO(), RATE * seconds
    write_clip(file, (draw(index / (count - 1)) for index in range(count)), RATE, codec)
    file.seek(0)
    return file


def sample_clip(codec: str = "mpeg4") -> io.BytesIO:
    """A red ball bounces across the grass towards a tree, under a blue sky and a yellow sun."""
    return _clip(_draw, codec)


class Mover(NamedTuple):
    """Places are of its centre, from 0 to 1 across and down; times are shares of the clip."""

    colour: str
    shape: str  # "circle", "square" or "triangle"
    start: tuple[float, float]
    end: tuple[float, float]
    shown: tuple[float, float] = (0, 1)
    radius: int = 36
    bend: tuple[float, float] = (0, 0)  # how far it is off the straight line half way

    def centre(self, progress: float) -> tuple[float, float]:
        axes = zip(self.start, self.end, self.bend, strict=True)
        x, y = (a + (b - a) * progress + 4 * bend * progress * (1 - progress) for a, b, bend in axes)
        return x, y

    def draw(self, picture: Image.Image, progress: float) -> None:
        (x, y), sides = self.centre(progress), {"circle": 48, "square": 4, "triangle": 3}[self.shape]
        circle = (x * picture.width, y * picture.height, self.radius * (1 + 1 / sides))
        ImageDraw.Draw(picture).regular_polygon(circle, sides, fill=self.colour)


def shapes_clip(movers: Sequence[Mover], codec: str = "mpeg4", seconds: int = SECONDS) -> io.BytesIO:
    def draw(progress: float) -> Image.Image:
        picture = Image.new("RGB", (WIDTH, HEIGHT), "whitesmoke")
        for mover in movers:
            if mover.shown[0] <= progress <= mover.shown[1]:
                mover.draw(picture, progress)
        return picture

    return _clip(draw, codec, seconds)
