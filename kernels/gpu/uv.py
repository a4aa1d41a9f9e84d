"""UV-Prune's score. It reads the visual rows where they lie, and makes no float32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _closeness(states: tl.tensor, direction: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    x = tl.load(states + column, column < WIDTH, 0.0).to(tl.float32)
    return tl.sum(x * tl.load(direction + column, column < WIDTH, 0.0)) / tl.maximum(tl.sqrt(tl.sum(x * x)), 1e-12)


@triton.jit
def _uv_scores(
    before: tl.tensor,
    after: tl.tensor,
    visual: tl.tensor,
    directions: tl.tensor,
    scores: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.load(visual + tl.program_id(0)) * WIDTH
    gained = _closeness(after + at, directions + WIDTH, WIDTH, BLOCK) - _closeness(
        before + at, directions, WIDTH, BLOCK
    )
    tl.store(scores + tl.program_id(0), gained)


def uv_scores(before: Tensor, after: Tensor, visual: Tensor, directions: Tensor) -> Tensor:
    """States [rows, width] at two depths, the rows to score, and a float32 direction for each depth [2, width]."""
    width, scores = before.shape[1], before.new_empty(len(visual), dtype=torch.float32)
    tensors = (tensor.contiguous() for tensor in (before, after, visual, directions))
    _uv_scores[(len(visual),)](*tensors, scores, width, triton.next_power_of_2(width), num_warps=8)
    return scores
