"""Where the rows of a pass stand, as int64s that the kernels read.

A pass has a span of rows for each request. Nothing that changes from pass to pass is a launch argument of a Triton
kernel, not even a cache's address. So one CUDA graph serves every length, every mask and every video.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_ROWS = 64  # a row's mask is one word
FIRST, ROWS, START, SHARED, CONTEXT, SLOTS, MASKS = range(7)
PLAN_SIZE = MASKS + MAX_ROWS
ADDRESS, CAPACITY, PREFIX_ADDRESS, PREFIX_CAPACITY, CACHE_SIZE = range(5)
# In place of a cache, a recurrent layer has the addresses of its state, and of where the pass leaves its trace.
MATRIX, HISTORY, RECORDS, INPUTS = range(CACHE_SIZE)

_CAUSAL = (1 << torch.arange(MAX_ROWS)).cumsum(0)


class DeltaShape(NamedTuple):
    """The sizes of a Gated DeltaNet layer."""

    taps: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def channels(self) -> int:
        """The channels of its convolution."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class RowSpan(NamedTuple):
    """One request's rows in a pass."""

    rows: int
    start: int  # the cache slot of the first
    shared: int = 0  # slots below this are in the prefix's buffer; the request's own buffer begins with this one
    slots: Tensor | None = None  # int64, ascending: those attended to, the rows' own last; None for all up to these
    mask: Tensor | None = None  # [rows, rows]: which of these rows each sees; None for causal

    @property
    def context(self) -> int:
        """How many slots come before its rows. Every row sees them."""
        return self.start if self.slots is None else len(self.slots) - self.rows

    @property
    def own_end(self) -> int:
        """How many rows the request's own buffer must hold."""
        return self.start + self.rows - self.shared


def _mask_words(span: RowSpan) -> Tensor:
    if span.mask is None:
        return _CAUSAL
    bits = span.mask.long() << torch.arange(span.rows, device=span.mask.device)
    return pad(bits.sum(1), (0, MAX_ROWS - span.rows))


def describe_pass(spans: Sequence[RowSpan]) -> Tensor:
    """[spans, PLAN_SIZE] for the Triton kernels, on the masks' device. Rows after the last span's are padding."""
    places, first = [], 0
    for span in spans:
        slots = 0 if span.slots is None else span.slots.data_ptr()
        places.append([first, span.rows, span.start, span.shared, span.context, slots])
        first += span.rows
    words = [_mask_words(span) for span in spans]
    device = next((each.device for each in words if not each.is_cpu), words[0].device)
    place, *words = (part.to(device, non_blocking=device.type == "cuda") for part in (torch.tensor(places), *words))
    return torch.cat([place, torch.stack(words)], 1)


def describe_cache(own: Tensor, end: int, prefix: Tensor | None = None) -> list[int]:
    """One layer's buffers, [2, key heads, capacity, head size] each. A pass will write `own` up to row `end`."""
    prefix = own if prefix is None else prefix
    addresses, capacity = (own.data_ptr(), prefix.data_ptr()), own.shape[2]
    if end > capacity or not (own.is_contiguous() and prefix.is_contiguous()) or (addresses[0] | addresses[1]) % 16:
        raise ValueError(f"rows up to slot {end} do not fit a cache of {tuple(own.shape)}")  # the kernels trust these
    return [addresses[0], capacity, addresses[1], prefix.shape[2]]
