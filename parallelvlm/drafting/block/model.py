"""A block network joined to its target's embedding and head: from the target's states to a draft tree."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parallelvlm.drafting.block.network import BlockNetwork
from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.protocol import Draft
from parallelvlm.kernels.cpu import PackedMatrix
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends import cpu_backend
from parallelvlm.runtime.noise import gumbel
from parallelvlm.runtime.packing import PackedLinear
from parallelvlm.runtime.stack import TextStack

CANDIDATES = 16  # for each slot, unless the config says otherwise
BRANCHES = 8


class Noise(NamedTuple):
    """What the target will add to its scores when it samples."""

    keys: Tensor  # [slots, 1, 1], for `gumbel`
    scale: Tensor


class Rejection(NamedTuple):
    """What a pass turned down, for DFlow's relay."""

    token: Tensor  # [blocks]: the first rejected token
    states: Tensor  # [blocks, slots, taps * width]: the target's taps at it and at those drafted after it
    valid: Tensor  # [blocks, slots]


def odds_of(ids: Tensor, scores: Tensor, covered: Tensor, *noise: Tensor) -> Tensor:
    """From `BlockModel._score`, the chance of each candidate after each of the slot before."""
    if noise:
        keys, scale = noise
        scores = scores + scale * gumbel(keys, ids[:, None])
    return (scores.softmax(-1) * covered[:, None, None]).nan_to_num().clamp(max=1)


def block_inputs(network: BlockNetwork, stack: TextStack, anchors: Tensor, rejection: Rejection | None) -> Tensor:
    """[blocks, size, width] for these anchor tokens."""
    config = network.config
    ids = anchors.new_full((len(anchors), config.block_size), config.value("mask_token_id"))
    ids[:, 0] = anchors
    like = network.norm.weight
    blocks: Tensor = stack.embed(ids).to(like) * config.value("input_embedding_scale", 1.0)
    if rejection is None or network.relay is None:
        return blocks
    relayed: Tensor = network.relay(
        blocks[:, 0],
        stack.embed(rejection.token).to(like),
        network.context(rejection.states[:, : config.block_size - 1].to(like)),
    )
    relayed = relayed * rejection.valid[:, : config.block_size - 1, None].to(like.device)
    return blocks + nn.functional.pad(relayed, (0, 0, 1, config.block_size - 1 - relayed.shape[1]))


class BlockModel:
    """Takes `network` over. It drafts only the ids in `vocabulary`, with `head` for their rows if it has its own."""

    def __init__(
        self, network: BlockNetwork, stack: TextStack, vocabulary: Tensor | None = None, head: Tensor | None = None
    ) -> None:
        self.config, self._stack = network.config, stack
        self.network = network.requires_grad_(False)
        for parameter in network.parameters():  # not `.to`, which would round the rotary frequencies too
            parameter.data = parameter.data.to(stack.device, stack.dtype)
        network.rotary_emb.to(stack.device)
        self._vocabulary = None if vocabulary is None else vocabulary.to(stack.device)
        self._head: Callable[[Tensor], Tensor] = stack.head
        backend = cpu_backend(stack.device, stack.dtype)
        if vocabulary is not None:
            rows = (stack.head_rows(vocabulary) if head is None else head).to(stack.device, stack.dtype)
            self._head = PackedMatrix(backend, [rows], [None]) if backend else lambda x: nn.functional.linear(x, rows)
        for module in list(network.modules()) if backend else ():
            for name, child in module.named_children():
                if backend and isinstance(child, nn.Linear):
                    setattr(module, name, PackedLinear(PackedMatrix(backend, [child.weight], [child.bias])))

    @torch.no_grad()
    def remember(self, memory: list[Tensor], states: Tensor) -> list[Tensor]:
        """`memory`, each layer's context keys and values, with rows for more of the target's `states`."""
        if not len(states):
            return memory
        fresh = self._keys_and_values(
            states.to(self.network.norm.weight), self._one(memory[0].shape[2] if memory else 0)
        )
        return [torch.cat(pair, 2) for pair in zip(memory, fresh, strict=True)] if memory else fresh

    def _one(self, value: int) -> Tensor:
        return ops.to_device([value], self._stack.device)

    def _keys_and_values(self, states: Tensor, first: Tensor) -> list[Tensor]:
        return self.network.remember(self.network.context(states), first)

    @torch.no_grad()
    def slots(self, memory: list[Tensor], anchor: int, rejection: Rejection | None = None) -> tuple[Tensor, Tensor]:
        """One pass: each slot's hidden state, and its logits over the draft vocabulary."""
        return self._slots(memory, self._one(anchor), self._one(memory[0].shape[2]), rejection)

    def _hidden(self, block: Tensor, position: Tensor, memory: list[Tensor]) -> Tensor:
        return torch.as_tensor(self.network(block, position, memory)[0])

    def _slots(
        self, memory: list[Tensor], anchor: Tensor, position: Tensor, rejection: Rejection | None
    ) -> tuple[Tensor, Tensor]:
        hidden = self._hidden(block_inputs(self.network, self._stack, anchor, rejection), position, memory)
        logits = self._head(hidden).to(hidden.device, torch.float32) * self.config.value("output_multiplier", 1.0)
        if cap := self.config.value("final_logit_softcapping"):
            logits = torch.tanh(logits / cap) * cap
        return hidden, logits

    def _score(
        self, memory: list[Tensor], anchor: Tensor, position: Tensor, rejection: Rejection | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's candidates; their scores [slot, candidate before, candidate]; and the chance of a right one."""
        hidden, logits = self._slots(memory, anchor, position, rejection)
        best = logits.log_softmax(-1).topk(min(logits.shape[1], self.config.value("selector_top_k") or CANDIDATES))
        ids = best.indices if self._vocabulary is None else self._vocabulary[best.indices]
        scores = best.values[:, None].expand(-1, ids.shape[1], -1)
        if selector := self.network.candidate_selector:
            before = torch.cat([anchor.expand_as(ids[:1]), ids[:-1]])
            asked = selector.predecessor_codebook[before] * selector.hidden_projection(hidden)[:, None]
            scores = scores + asked @ selector.successor_codebook[ids].mT
        return ids, scores, best.values.exp().sum(-1)

    @torch.no_grad()
    def draft(
        self,
        memory: list[Tensor],
        anchor: int,
        size: int,
        rejection: Rejection | None = None,
        noise: Noise | None = None,
        branches: int = BRANCHES,
    ) -> Draft:
        """The `size` likeliest paths through the slots' candidates. With one branch, the greedy chain."""
        scored = ops.to_host(*self._score(memory, self._one(anchor), self._one(memory[0].shape[2]), rejection))
        tokens, table = scored[0].numpy(), odds_of(*scored, *(noise or ())).numpy()

        def following(node: tuple[int, int]) -> Iterator[tuple[int, float, tuple[int, int]]]:
            slot, before = node
            for candidate in (-table[slot, before]).argsort()[:branches].tolist() if slot < len(table) else ():
                if (odds := float(table[slot, before, candidate])) > 1e-6:
                    yield int(tokens[slot, candidate]), odds, (slot + 1, candidate)

        return Draft.grow((0, 0), following, size)

    def queue(
        self, memory: list[Tensor], anchor: int, size: int, rejection: Rejection | None, noise: Noise | None
    ) -> Draft | DeviceDraft:
        """`draft`, left on the device if the target can take it from there."""
        return self.draft(memory, anchor, size, rejection, noise)


def rejection_of(draft: Draft, last_row: int, states: Tensor) -> Rejection | None:
    """The likeliest path below the last accepted row. In a chain, that is the rest of it."""
    if not (rows := draft.likeliest(last_row)):
        return None
    valid = torch.ones(1, len(rows), dtype=torch.bool)
    return Rejection(torch.tensor([draft.tokens[rows[0] - 1]]), states[ops.to_device(rows, states.device)][None], valid)
