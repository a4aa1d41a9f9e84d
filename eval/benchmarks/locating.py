"""The error and speed of boxes and paths on rendered scenes, beside always guessing the mean shape."""

import argparse
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from parallelvlm import Location, VideoSpecDecoder
from parallelvlm.drafting.block.config import BlockConfig
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.eval.sets import movers
from parallelvlm.locating.head import is_head_config
from parallelvlm.locating.scores import distance, iou
from parallelvlm.locating.shapes import SHAPES, Point
from parallelvlm.video.render import Mover, shapes_clip

HELD_OUT = 1_000_000  # the first seed that is measured; --render counts from 0
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "token by token": ("none", {}),
    "verified": ("auto", {}),
    "one pass": ("auto", {"one_pass": True, "guard": 0}),
    "guarded": ("auto", {"one_pass": True}),
}
HEADER = ("shape", "method", "IoU", "path error", "sent back", "passes", "decode, ms", "faster", "total, s", "faster")


class Trial(NamedTuple):
    truth: list[Point]
    found: Location


def truth_of(mover: Mover, shape: str) -> list[Point]:
    box = movers.last_box(mover)
    return list(map(tuple, [box[:2], box[2:]] if shape == "box" else movers.path(mover)))


def locate_all(decoder: VideoSpecDecoder, frames: int, shape: str, method: str, scene: list[Mover]) -> list[Trial]:
    """The scene starts with nothing cached, and its first mover's prefill is reused for the others."""
    drafter, options = METHODS[method]
    fresh = decoder.with_drafter(drafter)
    clip = shapes_clip(scene)
    return [
        Trial(truth_of(mover, shape), fresh.locate(clip, movers.query(mover), shape, num_frames=frames, **options))
        for mover in scene
    ]


def _scores(shape: str, pairs: list[tuple[list[Point], list[Point]]]) -> list[str]:
    score = f"{fmean((iou if shape == 'box' else distance)(*pair) for pair in pairs):.3f}"
    return [score, ""] if shape == "box" else ["", score]


def _seconds(trials: list[Trial]) -> tuple[float, float]:
    """Returns the mean seconds of decoding, and of a whole call on a video not seen before."""
    stats = [trial.found.stats for trial in trials]
    cold = (each.total_seconds for each in stats if not each.reused_tokens)
    return fmean(each.decode_seconds for each in stats), fmean(cold)


def rows(shape: str, trials: Mapping[str, list[Trial]]) -> Iterator[list[str]]:
    plain = trials["token by token"]
    plain_decode, plain_total = _seconds(plain)
    usual = np.mean([truth_of(mover, shape) for seed in range(250) for mover in movers.scene(seed)], 0).tolist()
    yield [shape, "the mean shape", *_scores(shape, [(usual, trial.truth) for trial in plain]), *[""] * 6]
    for name, own in trials.items():
        decode, total = _seconds(own)
        doubtful = fmean(found.doubtful / np.size(truth) for truth, found in own)
        yield [
            shape,
            name,
            *_scores(shape, [(found.points, truth) for truth, found in own]),
            f"{doubtful:.0%}" if name == "guarded" else "",
            f"{fmean(found.stats.target_passes for _, found in own):.1f}",
            f"{1000 * decode:.0f}",
            f"{plain_decode / decode:.1f}x",
            f"{total:.1f}",
            f"{plain_total / total:.2f}x",
        ]


def run(arguments: argparse.Namespace) -> Report | None:
    if arguments.render:
        movers.render(range(arguments.scenes or 500), arguments.render)
        return None
    pool = ModelPool.from_arguments(arguments, prefill_cache_mb=None)
    settings = pool.checkpoint.sibling(arguments.draft_model).config()
    if not is_head_config(settings):
        raise OptionError(f"{arguments.draft_model} is not a shape head")
    frames = BlockConfig(settings).extension["num_frames"]
    decoder = pool.decoder("auto")
    decoder.locate(shapes_clip(movers.scene(0)), "it", one_pass=True, guard=1, num_frames=1)  # warms up

    scenes = [movers.scene(HELD_OUT + number) for number in range(arguments.scenes or 12)]
    cells: list[list[str]] = []
    equal: list[bool] = []
    for shape in SHAPES:
        methods = {name: partial(locate_all, decoder, frames, shape, name) for name in METHODS}
        trials = {name: list(chain(*own)) for name, own in harness.take_turns(methods, scenes).items()}
        cells += rows(shape, trials)
        pairs = zip(trials["token by token"], trials["verified"], strict=True)
        equal += (plain.found.points == verified.found.points for plain, verified in pairs)
    footer = f"Verified equals token by token on {sum(equal)} of {len(equal)} shapes."
    return Report(pool.device, [Table.of(HEADER, cells), footer])
