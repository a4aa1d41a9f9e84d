"""SwiGLU's activation and product."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + at, at < count)
    wide = x.to(tl.float32)
    tl.store(out + at, (wide * tl.sigmoid(wide)).to(x.dtype) * tl.load(up + at, at < count), at < count)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    _swiglu[(triton.cdiv(out.numel(), BLOCK),)](gate.contiguous(), up.contiguous(), out, out.numel(), BLOCK)
    return out
