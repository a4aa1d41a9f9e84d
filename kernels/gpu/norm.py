"""The residual add and the RMSNorm after it, a row in each program."""

import triton
import triton.language as tl
from torch import Tensor

from parallelvlm.kernels.gpu.launch import dependent_launch, wait_for_inputs


@triton.jit
def _add_rms_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    column = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(hidden + at, real, 0.0)
    if update is not None:
        x += tl.load(update + at, real, 0.0)
        tl.store(summed + at, x, real)
    wide = x.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon)
    tl.store(normed + at, (wide * factor).to(x.dtype) * tl.load(gain + column, real), real)


def add_rms_norm(hidden: Tensor, update: Tensor | None, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """`hidden + update` and its norm, [rows, width] each."""
    hidden, (rows, width) = hidden.contiguous(), hidden.shape
    summed, normed = hidden if update is None else hidden.new_empty(rows, width), hidden.new_empty(rows, width)
    update, block = None if update is None else update.contiguous(), triton.next_power_of_2(width)
    _add_rms_norm[(rows,)](
        hidden, update, gain, summed, normed, epsilon, width, block, num_warps=8, **dependent_launch(hidden.device)
    )
    return summed, normed
