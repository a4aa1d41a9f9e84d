"""The preallocated key-value cache. Rolling back is setting `length`: stale rows get overwritten."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parallelvlm.runtime import ops


@dataclass
class KVCache:
    layers: list[Tensor]  # [2, key heads, capacity, head size] each: keys, then values
    length: int = 0  # the slot that the next row is written to; not its rotary position
    seen: Tensor | None = None  # if set, rows attend to these slots and to those from `base` on
    base: int = 0

    @property
    def capacity(self) -> int:
        return min(layer.shape[2] for layer in self.layers)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @torch.inference_mode(False)  # a cache outlives its caller's mode, and other threads write to it
    def reserve(self, capacity: int) -> None:
        """Grows a layer at a time, so that two whole caches never exist at once."""
        for index, old in enumerate(self.layers):
            if capacity > old.shape[2]:
                grown = old.new_empty(2, old.shape[1], capacity, old.shape[3])
                grown[:, :, : self.length] = old[:, :, : self.length]
                self.layers[index] = grown

    def keep_path(self, start: int, rows: Sequence[int]) -> None:
        """Of the rows written from slot `start` on, keeps `rows` (ascending) and closes the gaps."""
        self.length = start + len(rows)
        if rows[-1] != len(rows) - 1:
            kept = torch.tensor(rows)
            for layer in self.layers:
                kept = ops.to_device(kept, layer.device)
                ops.keep_path(layer, start, kept)

    def view(self, seen: Tensor, base: int) -> "KVCache":
        """The same memory, for a reader that attends only to `seen` and writes its own rows from `base` on."""
        return KVCache(self.layers, base, seen, base)

    def slots(self, rows: int) -> Tensor | None:
        """The slots that the next `rows` rows attend to, their own included. None means all up to theirs."""
        if self.seen is None:
            return None
        return torch.cat([self.seen, torch.arange(self.base, self.length + rows, device=self.seen.device)])
