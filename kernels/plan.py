"""Where a pass stands, as int64s that the Triton kernels read from device memory.

Nothing that changes from pass to pass is a launch argument, not even the cache's address. So one
CUDA graph serves every length, every mask and every video.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_ROWS = 64  # a row's mask is one word
START, ROWS, CONTEXT, SLOTS, MASKS = range(5)
PLAN_SIZE = MASKS + MAX_ROWS
ADDRESS, CAPACITY = range(2)

_CAUSAL = (1 << torch.arange(MAX_ROWS)).cumsum(0)


def describe_pass(start: int, rows: int, slots: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """`rows` rows are written from slot `start` on; rows of the tensors beyond those are padding.

    They attend to `slots` (int64, on the device, ending with their own), or to all slots up to theirs.
    `mask` [rows, rows] says which of their own each sees; it is causal by default. The plan is where the mask is.
    """
    words = _CAUSAL
    if mask is not None:
        words = pad((mask.long() << torch.arange(rows, device=mask.device)).sum(1), (0, MAX_ROWS - rows))
    place = torch.tensor([start, rows, *((start, 0) if slots is None else (len(slots) - rows, slots.data_ptr()))])
    return torch.cat([place.to(words.device, non_blocking=words.is_cuda), words])


def describe_cache(cache: Tensor, end: int) -> list[int]:
    """One layer's [2, key heads, capacity, head size], which a pass will write up to slot `end`."""
    if end > cache.shape[2] or not cache.is_contiguous() or cache.data_ptr() % 16:  # the kernels trust the address
        raise ValueError(f"rows up to slot {end} do not fit a cache of {tuple(cache.shape)}")
    return [cache.data_ptr(), cache.shape[2]]
