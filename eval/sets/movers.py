"""Rendered scenes of moving shapes, whose boxes and paths are known. A seed decides all of a scene."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from parallelvlm.system.storage import write_bytes, write_text
from parallelvlm.video.render import HEIGHT, WIDTH, Mover, shapes_clip

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
OUTLINES = ("circle", "square", "triangle")
MOVERS, WAYPOINTS = 4, 10


def scene(seed: int) -> list[Mover]:
    """Each has its own colour, and follows a curve from anywhere to anywhere."""
    chance = random.Random(f"movers {seed}")

    def place() -> tuple[float, float]:
        return chance.uniform(0.1, 0.9), chance.uniform(0.18, 0.82)

    def mover(colour: str) -> Mover:
        bend = (chance.uniform(-0.1, 0.1), chance.uniform(-0.1, 0.1))
        return Mover(colour, chance.choice(OUTLINES), place(), place(), radius=chance.randint(26, 42), bend=bend)

    return [mover(colour) for colour in chance.sample(COLOURS, MOVERS)]


def query(mover: Mover) -> str:
    return f"the {mover.colour} {mover.shape}"


def last_box(mover: Mover) -> list[float]:
    alone = Image.new("RGBA", (WIDTH, HEIGHT))
    mover.draw(alone, 1)
    return [round(edge / side, 4) for edge, side in zip(alone.getbbox() or (), (WIDTH, HEIGHT) * 2, strict=True)]


def path(mover: Mover) -> list[list[float]]:
    return [[round(value, 4) for value in mover.centre(index / (WAYPOINTS - 1))] for index in range(WAYPOINTS)]


def render(seeds: Iterable[int], manifest: Path) -> None:
    """Writes the clips, and beside them a manifest with each mover's box and path."""
    rows = []
    for seed in seeds:
        movers, clip = scene(seed), manifest.with_name(f"{seed}.mp4")
        write_bytes(clip, shapes_clip(movers).getvalue())
        for mover in movers:
            rows.append({"video": clip.name, "query": query(mover), "box": last_box(mover), "path": path(mover)})
    write_text(manifest, "".join(json.dumps(row) + "\n" for row in rows))
