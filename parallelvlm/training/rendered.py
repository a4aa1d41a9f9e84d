"""Scenes to train on when there are no videos. The prompts give the answers their subjects, so these can be plain."""

import random

from PIL import Image, ImageDraw

from parallelvlm.video import Video
from parallelvlm.video.render import HEIGHT, SECONDS, WIDTH, Mover

SCENES = 10_000  # more than any run has time for
COLOURS = ("red", "green", "blue", "yellow", "purple", "black", "white", "orange", "skyblue", "tan", "gray", "pink")
CAPTIONS = ("", "", "", "Welcome", "Step 1", "Breaking news", "Settings", "Subscribe", "The End")


def render_scene(name: str, num_frames: int) -> Video:
    """Shapes that move over a sky and a ground, sometimes under a caption. The name decides all of it."""
    chance = random.Random(name)
    sky, ground, ink, *colours = chance.sample(COLOURS, chance.randint(4, 8))
    horizon, caption = chance.uniform(0.4, 1.2) * HEIGHT, chance.choice(CAPTIONS)

    def place() -> tuple[float, float]:
        return chance.uniform(0.1, 0.9), chance.uniform(0.2, 0.8)

    outlines = ("circle", "square", "triangle")
    movers = [
        Mover(colour, chance.choice(outlines), place(), place(), radius=chance.randint(15, 70)) for colour in colours
    ]

    def draw(progress: float) -> Image.Image:
        picture = Image.new("RGB", (WIDTH, HEIGHT), sky)
        ImageDraw.Draw(picture).rectangle((0, horizon, WIDTH, horizon + HEIGHT), ground)
        for mover in movers:
            mover.draw(picture, progress)
        ImageDraw.Draw(picture).text((20, 12), caption, ink, font_size=36)
        return picture

    times = [SECONDS * index / num_frames for index in range(num_frames)]
    return Video([draw(time / SECONDS) for time in times], times, SECONDS)
