"""Renders a lecture: slides that fade into one another, with noise, and a clock and a speaker in the corners."""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from parallelvlm.system.storage import replacing

WIDTH, HEIGHT, RATE, SECONDS = 640, 360, 10, 1200
FADE_SECONDS = 0.6
NOISE = 2  # the standard deviation, in levels of 255
NOISE_PATTERNS = 31
SPEAKER = (490, 245, 632, 352)  # left, top, right, bottom
CLOCK = (545, 6)
WORD_SECONDS = 0.36


class Slide(NamedTuple):
    start: float
    title: str
    lines: Sequence[str] = ()


BRIEF_SLIDE = Slide(750, "Laboratory door", ["The door code is 4729"])
SLIDES = (
    Slide(0, "Measuring things", ["Lecture 4"]),
    Slide(47, "Plan for today", ["Units", "Errors", "Samples"]),
    Slide(131, "Units", ["Length in metres", "Mass in kilograms"]),
    Slide(218, "Two kinds of error", ["Random error"]),
    Slide(286, "Two kinds of error", ["Random error", "Systematic error"]),
    Slide(384, "Instruments", ["A ruler", "A balance", "A stopwatch"]),
    Slide(502, "The mean", ["Add the readings", "Divide by their number"]),
    Slide(641, "The spread", ["How far readings stray"]),
    BRIEF_SLIDE,
    Slide(755, "Larger samples", ["Less random error", "The same bias"]),
    Slide(868, "Our test subject", ["The animal is a penguin"]),
    Slide(989, "Common mistakes", ["Rounding too early", "Dropping outliers"]),
    Slide(1107, "Summary", ["Measure twice", "Report the error"]),
)

# By the second after which each is said. None is on a slide, and the rest of the talk says nothing.
REMARKS = {
    0: "Good morning, and welcome back to the course.",
    140: "Before I forget, the final exam has been moved to Thursday, in the old library.",
    395: "My grandmother kept a goat named Oliver, and that is where my interest in this began.",
    610: "The first prototype cost nine hundred dollars, which was far more than we had planned.",
    835: "Our field trip this year goes to Portugal, so please check your passports.",
    1065: "For homework, read chapter seven, and bring a yellow pencil next week.",
    1185: "That is all for today. Thank you for listening.",
}
LEADS = (
    "As you can see,|Now,|In practice,|Keep in mind that|It turns out that|Notice that|Of course,|To put it simply,"
    "|Many people forget that|In my experience,"
)
SUBJECTS = (
    "the simplest model|a careful measurement|the second method|this kind of estimate|the usual approach"
    "|a larger sample|the earlier result|each new experiment|the standard argument|a rough calculation"
    "|the whole procedure|a good diagram|the next example|any honest comparison"
)
CLAIMS = (
    "depends on assumptions that we rarely write down|tells us less than we would like about the cause"
    "|works well until the conditions start to change|has to be repeated before anyone should trust it"
    "|hides a good deal of detail in a single number|is easier to explain than it is to carry out"
    "|leads to a question that is still open today|becomes clearer once you try it for yourself"
    "|gives nearly the same answer from both directions|can go wrong in ways that are hard to notice"
    "|was considered surprising when it first appeared|shows why small errors tend to add up over time"
    "|needs more patience than talent|makes sense only beside the alternatives"
)


def subtitles() -> str:
    """The talk as an SRT file, with a cue for each sentence."""
    draws = random.Random(0)
    filler = list(product(SUBJECTS.split("|"), CLAIMS.split("|"))) * 2
    draws.shuffle(filler)
    remarks, cues, now = sorted(REMARKS.items()), list[str](), 1.0
    while remarks:
        text = remarks.pop(0)[1] if now >= remarks[0][0] else " ".join([draws.choice(LEADS.split("|")), *filler.pop()])
        end = now + WORD_SECONDS * len(text.split())
        cues.append(f"{len(cues) + 1}\n{_srt_time(now)} --> {_srt_time(end)}\n{text.removesuffix('.')}.\n")
        now = end + draws.choice([0.4, 0.6, 0.8, 1, 1.5, 3])
    return "\n".join(cues)


def _srt_time(seconds: float) -> str:
    return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", ",")


def _drawn(slide: Slide) -> Image.Image:
    picture = Image.new("L", (WIDTH, HEIGHT), 230)
    draw = ImageDraw.Draw(picture)
    draw.text((34, 34), slide.title, 30, ImageFont.load_default(42))
    draw.line((34, 90, WIDTH - 34, 90), 110, 3)
    for number, line in enumerate(slide.lines):
        draw.text((46, 112 + 52 * number), line, 30, ImageFont.load_default(35))
    return picture


def _draw_speaker(draw: ImageDraw.ImageDraw, time: float) -> None:
    """Someone who sways, talks and now and then lifts a hand."""
    left, top, right, bottom = SPEAKER
    x = (left + right) / 2 + 15 * math.sin(0.7 * time) + 6 * math.sin(2.3 * time)
    y = top + 37 + 3 * math.sin(1.1 * time)
    hand = bottom - 10 - 60 * max(math.sin(0.21 * time), 0) ** 8
    draw.rectangle(SPEAKER, 120)
    draw.rectangle((x - 33, y + 24, x + 33, bottom), 50)
    draw.ellipse((x - 18, y - 23, x + 18, y + 23), 195)
    for side in (-7, 7):
        draw.circle((x + side, y - 5), 2, 30)
    draw.ellipse((x - 6, y + 9, x + 6, y + 11 + 5 * abs(math.sin(9 * time))), 60)
    draw.circle((x - 39, hand), 8, 195)


def pictures(slides: Sequence[Slide], seconds: int) -> Iterator[NDArray[np.uint8]]:
    """Grey, [height, width]."""
    starts, drawn = [slide.start for slide in slides], [_drawn(slide) for slide in slides]
    noise = np.random.default_rng(0).normal(0, NOISE, (NOISE_PATTERNS, HEIGHT, WIDTH)).astype(np.int8).view(np.uint8)
    digits = ImageFont.load_default(18)
    for second in range(seconds):
        clock = Image.new("L", (90, 24))
        ImageDraw.Draw(clock).text((0, 0), f"10:{second // 60:02}:{second % 60:02}", 255, digits)
        for number in range(second * RATE, (second + 1) * RATE):
            time = number / RATE
            at = bisect_right(starts, time) - 1
            faded = (time - starts[at]) / FADE_SECONDS
            picture = Image.blend(drawn[at - 1], drawn[at], faded) if at and faded < 1 else drawn[at].copy()
            picture.paste(30, CLOCK, clock)
            _draw_speaker(ImageDraw.Draw(picture), time)
            yield np.asarray(picture) + noise[number % NOISE_PATTERNS]  # no level is near enough to 0 or 255 to wrap


def render(path: Path, slides: Sequence[Slide] = SLIDES, seconds: int = SECONDS) -> None:
    """Writes the lecture with x264's usual keyframes and rate control, if FFmpeg has that encoder."""
    codec, options = ("libx264", {"preset": "veryfast"}) if "libx264" in av.codecs_available else ("mpeg4", {})
    planes = np.full((HEIGHT * 3 // 2, WIDTH), 128, np.uint8)
    with replacing(path) as unfinished, av.open(str(unfinished), "w", format="mp4") as container:
        stream = container.add_stream(codec, rate=RATE, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = WIDTH, HEIGHT
        for picture in pictures(slides, seconds):
            planes[:HEIGHT] = picture
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
