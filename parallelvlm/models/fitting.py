"""Scales frames down until a prompt fits. Qwen makes tokens in proportion to pixels, so a 4K clip would not."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from parallelvlm.models.families import Family
from parallelvlm.models.template import VideoShape
from parallelvlm.video.limits import Size, fitted

FEWEST_PIXELS = 1024
STEP = 0.9  # sizes come in steps, so that questions of other lengths get the same frames and share a prefill
ANSWER_ROOM = 4096  # tokens, or an eighth of the context if that is less


class Limit(NamedTuple):
    most: int  # a prompt of up to this many tokens is left as it is
    goal: int  # a longer one is cut to this, which leaves room for answers
    name: str

    @classmethod
    def of_context(cls, family: Family) -> "Limit":
        return cls(family.context - 1, family.context - min(ANSWER_ROOM, family.context // 8), "the model's context")

    @classmethod
    def of_memory(cls, rows: int) -> "Limit":
        return cls(rows, rows // 2, "the free memory")


class ScaledVideo(NamedTuple):
    timestamps: list[float]
    duration: float
    size: Size

    @classmethod
    def of(cls, video: VideoShape, max_pixels: int | None) -> "ScaledVideo":
        return cls(video.timestamps, video.duration, fitted(video.size, max_pixels))


class Scaling(NamedTuple):
    max_pixels: int
    tokens: int  # of the prompt
    unscaled_tokens: int
    limit: Limit  # which it was past

    def __str__(self) -> str:
        problem = f"a prompt of {self.unscaled_tokens:,} tokens would not fit {self.limit.name}"
        return f"{problem}, so frames are scaled to max_pixels={self.max_pixels}, which makes {self.tokens:,}"


def scale_to_fit(tokens_at: Callable[[int | None], int], pixels: int, limits: Sequence[Limit]) -> Scaling | None:
    """`tokens_at` counts a prompt at some max_pixels, and its largest frames have `pixels`.

    None if it fits as it is, or would not at any size.
    """
    limit, tokens = min(limits), tokens_at(None)
    if tokens <= limit.most or (floor := tokens_at(FEWEST_PIXELS)) > limit.most:
        return None
    goal = min(each.goal for each in limits)
    goal = goal if goal > floor else (floor + limit.most) // 2
    steps = range(math.ceil(math.log(FEWEST_PIXELS / pixels, STEP)))
    sizes = [FEWEST_PIXELS, *(int(pixels * STEP**step) for step in reversed(steps))]
    largest = sizes[bisect_right(sizes, goal, key=tokens_at) - 1]
    return Scaling(largest, tokens_at(largest), tokens, limit)
