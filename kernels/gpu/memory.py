"""The kernels' side of `plan.py`."""

import triton
import triton.language as tl

from parallelvlm.kernels import plan

START, ROWS, CONTEXT = tl.constexpr(plan.START), tl.constexpr(plan.ROWS), tl.constexpr(plan.CONTEXT)
SLOTS, MASKS = tl.constexpr(plan.SLOTS), tl.constexpr(plan.MASKS)
ADDRESS, CAPACITY = tl.constexpr(plan.ADDRESS), tl.constexpr(plan.CAPACITY)


@triton.jit
def cache_heads(
    cache: tl.tensor, head: tl.tensor, dtype: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a head's first key and first value. The capacity is an int64, and so is every offset."""
    base = tl.multiple_of(tl.load(cache + ADDRESS).to(tl.pointer_type(dtype)), 16)
    stride = tl.load(cache + CAPACITY) * SIZE
    return base + head * stride, base + (KEY_HEADS + head) * stride
