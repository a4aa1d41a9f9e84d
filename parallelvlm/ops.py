"""The PyTorch reference for each kernel, and the choice of back end."""

import functools
import os
import warnings

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from parallelvlm.kernels.cpu import CpuBackend
from parallelvlm.options import check_choice

MASKED_ROWS = 256  # rows that share one explicit mask, which keeps memory linear in the prompt


def cpu_backend(device: torch.device, dtype: torch.dtype) -> CpuBackend | None:
    """The CPU kernels for one model, or None where the reference runs."""
    choice = os.environ.get("PARALLELVLM_KERNELS") or "auto"
    check_choice("PARALLELVLM_KERNELS", choice, ("auto", "pytorch", "avx2", "avx512", "neon"))
    if device.type != "cpu" or dtype != torch.float32 or choice == "pytorch":
        return None
    try:
        return CpuBackend(None if choice == "auto" else choice)
    except OSError as error:
        _warn_once(f"the CPU kernels are not available ({error}); using PyTorch, which is several times slower")
        return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def synchronize(device: torch.device) -> None:
    """Waits for this thread's queued work, so that a clock reading means something."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads [heads, rows, size]; cos and sin [rows, size]."""
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


def attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Causal attention of queries [heads, rows, size] to keys [key heads, keys, size] that end with their own.

    `mask` [rows, tail] says instead which of the last `tail` keys each row sees.
    """
    (heads, rows, size), (key_heads, count, _) = queries.shape, keys.shape
    group = heads // key_heads
    if mask is None and rows == count:
        keys, values = (tensor.repeat_interleave(group, 0)[None] for tensor in (keys, values))
        return scaled_dot_product_attention(queries[None], keys, values, is_causal=True, scale=scale)[0]

    out = []
    for first in range(0, rows, MASKED_ROWS):
        part = queries[:, first : first + MASKED_ROWS]
        seen = None
        if mask is not None or rows > 1:
            seen = queries.new_ones(part.shape[1], count, dtype=torch.bool).tril(count - rows + first)
            if mask is not None:
                seen[:, -mask.shape[1] :] &= mask[first : first + MASKED_ROWS].to(seen.device)
            seen = seen.repeat(group, 1)
        # The heads of a group become rows of one head, so that the cache is read once and never copied.
        folded = part.reshape(1, key_heads, -1, size)
        mixed = scaled_dot_product_attention(folded, keys[None], values[None], seen, scale=scale)
        out.append(mixed.reshape(heads, -1, size))
    return torch.cat(out, 1)
