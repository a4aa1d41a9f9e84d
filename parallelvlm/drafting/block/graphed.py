"""The block drafter's passes on fixed buffers, so that each is one CUDA graph."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from parallelvlm.drafting.block.candidates import Noise, Shortlist, candidates
from parallelvlm.drafting.block.model import BRANCHES, BlockModel, Rejection
from parallelvlm.drafting.block.network import BlockNetwork
from parallelvlm.drafting.device import DeviceDraft, likeliest_paths
from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.runtime.graphs import ROW_COUNTS, Replay, can_capture, padded_rows
from parallelvlm.runtime.stack import TextStack

LEAST_CONTEXT = 256


def _grown(tensor: Tensor, rows: int) -> Tensor:
    return pad(tensor, (0, 0, 0, rows - tensor.shape[-2]))


class GraphedBlockModel(BlockModel):
    """The context is padded to a power of two. A block sees only what stands before its anchor."""

    def __init__(
        self, network: BlockNetwork, stack: TextStack, vocabulary: Tensor | None = None, head: Tensor | None = None
    ) -> None:
        super().__init__(network, stack, vocabulary, head)
        capture = stack.is_whole and can_capture(stack.device)  # it calls the target's embedding and head
        passes = (BlockModel._keys_and_values, GraphedBlockModel._shortlist_flat, GraphedBlockModel._grow)
        self._reading, self._scoring, self._growing = (
            Replay(partial(run, weakref.proxy(self)), stack.device, capture) for run in passes
        )

    def _keys_and_values(self, states: Tensor, first: Tensor) -> list[Tensor]:
        if len(states) > ROW_COUNTS[-1]:
            return super()._keys_and_values(states, first)
        return [layer[:, :, : len(states)] for layer in self._reading(_grown(states, padded_rows(len(states))), first)]

    def _shortlist_flat(self, anchor: Tensor, position: Tensor, *rest: Tensor) -> Shortlist:
        layers = len(self.network.layers)
        rejection = Rejection(*rest[layers:]) if rest[layers:] else None
        return BlockModel._shortlist(self, list(rest[:layers]), anchor, position, rejection, self.config.slots)

    def _shortlist(
        self, memory: list[Tensor], anchor: Tensor, position: Tensor, rejection: Rejection | None, depth: int
    ) -> Shortlist:
        """The candidates of every slot, so that one graph serves every depth."""
        rows = max(LEAST_CONTEXT, 1 << (memory[0].shape[2] - 1).bit_length())
        inputs = [anchor, position, *(_grown(layer, rows) for layer in memory)]
        if rejection:
            slots = self.config.block_size - 1
            valid = torch.arange(slots)[None] < rejection.valid.sum()
            inputs += [rejection.token, _grown(rejection.states, slots), valid]
        return Shortlist(*self._scoring(*inputs))

    def _grow(self, anchor: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        """A tree's first nodes are the best smaller tree, so one graph serves every size."""
        parts = len(Shortlist._fields)
        noise = Noise(*rest[parts:]) if rest[parts:] else None
        ids, odds = candidates(self.network, Shortlist(*rest[:parts]), anchor, noise)
        return likeliest_paths(ids, odds, MAX_DRAFT_SIZE, BRANCHES)

    def queue(
        self, memory: list[Tensor], anchor: int, size: int, rejection: Rejection | None, noise: Noise | None
    ) -> DeviceDraft:
        token = self._one(anchor)
        shortlist = self._shortlist(memory, token, self._one(memory[0].shape[2]), rejection, size)
        return DeviceDraft(*(part[:size] for part in self._growing(token, *shortlist, *(noise or ()))))
