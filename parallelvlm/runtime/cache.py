"""The KV cache of one sequence. Rolling back is setting `length`: stale rows get overwritten."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.kernels.plan import Span, describe_cache
from parallelvlm.runtime import ops

GROWTH_ROWS = 64  # at least this many are added at a time


@dataclass
class KVCache:
    """Its first `shared` slots are in the buffers of a `prefix`, which it only reads. The rest are its own."""

    layers: list[Tensor]  # [2, key heads, own capacity, head size] each: keys, then values
    length: int = 0  # the slot that the next row is written to; not its rotary position
    prefix: Sequence[Tensor] = ()
    shared: int = 0
    seen: Tensor | None = None  # if set, rows attend to these slots and to those from `base` on
    base: int = 0

    @property
    def capacity(self) -> int:
        return self.shared + min((layer.shape[2] for layer in self.layers), default=0)

    @property
    def nbytes(self) -> int:
        """Of its own buffers."""
        return sum(layer.nbytes for layer in self.layers)

    @torch.inference_mode(False)  # a cache outlives its caller's mode, and other threads write to it
    def reserve(self, capacity: int) -> None:
        """Grows a layer at a time, so that two whole caches never exist at once."""
        written = self.length - self.shared
        for index, old in enumerate(self.layers):
            if capacity - self.shared > old.shape[2]:
                grown = old.new_empty(2, old.shape[1], capacity - self.shared, old.shape[3])
                grown[:, :, :written] = old[:, :, :written]
                self.layers[index] = grown

    def make_room(self, rows: int) -> None:
        """For this many more rows. It grows by half at a time, so a long answer is copied only a few times."""
        if (needed := self.length + rows) > self.capacity:
            self.reserve(needed + max(GROWTH_ROWS, (self.length - self.shared) // 2))

    def rows(self, start: int, stop: int) -> list[Tensor]:
        """Each layer's keys and values in these slots, which must be its own. They are not copied."""
        return [layer[:, :, start - self.shared : stop - self.shared] for layer in self.layers]

    @torch.inference_mode(False)
    def fork(self, shared: int, rows: Sequence[Tensor]) -> "KVCache":
        """A cache that has this one's first `shared` slots as its prefix, and then a copy of `rows`."""
        own = [layer.clone(memory_format=torch.contiguous_format) for layer in rows]
        return KVCache(own, shared + own[0].shape[2], self.layers if shared else (), shared)

    def split(self, shared: int) -> "KVCache":
        """Gives its buffers away as a prefix, which it returns, and goes on with a copy of the slots after `shared`."""
        whole = replace(self)
        self.layers, self.prefix, self.shared = (
            whole.fork(shared, whole.rows(shared, self.length)).layers,
            whole.layers,
            shared,
        )
        return whole

    def view(self, seen: Tensor, base: int) -> "KVCache":
        """The same memory, for a reader that attends only to `seen` and writes its own rows from `base` on."""
        return replace(self, length=base, seen=seen, base=base)

    def keep_path(self, start: int, rows: Sequence[int]) -> None:
        """Of the rows written from slot `start` on, keeps `rows` (ascending) and closes the gaps."""
        self.length = start + len(rows)
        if rows[-1] != len(rows) - 1:
            kept = torch.tensor(rows)
            for layer in self.layers:
                kept = ops.to_device(kept, layer.device)
                ops.keep_path(layer, start - self.shared, kept)

    def segment(self, rows: int, mask: Tensor | None = None) -> "Segment":
        """Its next `rows` rows, as a part of a pass."""
        slots = self.seen
        if slots is not None:
            slots = torch.cat([slots, torch.arange(self.base, self.length + rows, device=slots.device)])
        return Segment(self, Span(rows, self.length, self.shared, slots, mask))


class Segment(NamedTuple):
    """One sequence's part of a pass. The products are shared among segments, and attention runs for each alone."""

    cache: KVCache
    span: Span

    def describe(self) -> list[list[int]]:
        """Each layer's buffers, as the kernels take them."""
        cache, end = self.cache, self.span.own_end
        pairs = zip(cache.layers, cache.prefix or cache.layers, strict=True)
        return [describe_cache(own, end, prefix) for own, prefix in pairs]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """[key heads, rows, head size] each."""
        own, end = self.cache.layers[layer], self.span.own_end
        own[0, :, end - self.span.rows : end], own[1, :, end - self.span.rows : end] = keys, values

    def read(self, layer: int) -> Tensor:
        """[2, key heads, keys, head size]: what its rows attend to."""
        cache, span = self
        own, prefix = cache.layers[layer], cache.prefix[layer][:, :, : span.shared] if span.shared else None
        if span.slots is None:
            return own[:, :, : span.own_end] if prefix is None else torch.cat([prefix, own[:, :, : span.own_end]], 2)
        slots = span.slots.to(own.device)
        kept = own.index_select(2, (slots - span.shared).clamp(min=0))
        if prefix is None:
            return kept
        return torch.where(slots[:, None] < span.shared, prefix.index_select(2, slots.clamp(max=span.shared - 1)), kept)
