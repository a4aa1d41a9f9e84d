"""The output heads of trained drafters. The target's own can be a third of its weights, so they read less than that."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix
from parallelvlm.kernels.cpu.int8 import Int8Backend, Int8Matrix, RoundedMatrix
from parallelvlm.runtime.backends.cpu import PackedStack, integer_backend
from parallelvlm.runtime.int4 import Int4Linear
from parallelvlm.runtime.packing import is_plain_linear
from parallelvlm.runtime.stack import TextStack

LARGE_VOCABULARY = 100_000  # a head of more rows weighs about as much as all of a block drafter's layers
BLOCK, BLOCKS_READ = 8192, 10  # token ids in a block of the vocabulary, and blocks in a step
RECENT, MEMORY = 256, 0.98  # how many tokens choose the blocks, and each one's weight beside the next one's

Product = Callable[[Tensor], Tensor]


class Vocabulary(NamedTuple):
    """The tokens that a draft may have."""

    tokens: Tensor
    logits: Product  # from [rows, width] to [rows, tokens]


class DraftHead(nn.Module):
    """It scores the same tokens in every step."""

    def __init__(self, tokens: Tensor, product: Product) -> None:
        super().__init__()
        self.out_features, self._vocabulary = len(tokens), Vocabulary(tokens, product)

    def after(self, text: Sequence[int]) -> Vocabulary:
        return self._vocabulary


class BlockedHead(DraftHead):
    """It scores the blocks of the vocabulary that the recent text has used most, and else the first ones.

    A tokenizer numbers its tokens by frequency, and one for many languages has long runs of ids for each script.
    """

    def __init__(self, tokens: Tensor, whole: Product, part: Callable[[range], Product]) -> None:
        """`part` makes the product for some ids. It is called when they are first needed."""
        super().__init__(tokens, whole)
        self._blocks = [range(start, min(start + BLOCK, len(tokens))) for start in range(0, len(tokens), BLOCK)]
        self._part, self._made, self._lock = part, dict[range, Product](), threading.Lock()

    def after(self, text: Sequence[int]) -> Vocabulary:
        count = len(self._blocks)
        newest_first = np.array(text[: -RECENT - 1 : -1]) // BLOCK
        use = np.bincount(newest_first, MEMORY ** np.arange(len(newest_first)), count)[:count]
        ranks = np.argsort(-use - 1 / np.arange(1, count + 1))
        blocks = [self._blocks[index] for index in sorted(ranks[:BLOCKS_READ])]
        with self._lock:
            self._made |= {block: self._part(block) for block in blocks if block not in self._made}
            products = [self._made[block] for block in blocks]
        tokens = torch.cat([self._vocabulary.tokens[block.start : block.stop] for block in blocks])
        return Vocabulary(tokens, lambda hidden: torch.cat([product(hidden) for product in products], 1))


def cpu_kernels(target: TextStack) -> CpuBackend | None:
    """The target's, if it runs on them. Each has memory of its own, which is freed with the last matrix in it."""
    return CpuBackend(target.backend) if isinstance(target, PackedStack) and target.backend != "pytorch" else None


def integer_kernels(target: TextStack) -> Int8Backend | None:
    return integer_backend(backend) if (backend := cpu_kernels(target)) else None


def _unrounded(target: TextStack, weight: Tensor) -> Product:
    if backend := cpu_kernels(target):
        return PackedMatrix(backend, [weight.cpu()], [None])
    return partial(linear, weight=weight.to(target.device, target.dtype, copy=True))


def block_head(target: TextStack, weight: Tensor | None) -> Product:
    """With no `weight` [tokens, width], it is the target's. The CPU kernels read a large one in 4 bits."""
    head: Product = target.head if weight is None else _unrounded(target, weight)
    if isinstance(head, PackedMatrix) and head.outputs > LARGE_VOCABULARY and (rounding := integer_kernels(target)):
        return RoundedMatrix(rounding, head, 4)
    return head


def own_head(target: TextStack, weight: Tensor, tokens: Tensor) -> DraftHead:
    """EAGLE-3's, which was trained with few enough tokens. The CPU kernels read it in 8 bits."""
    rounding = integer_kernels(target)
    product = Int8Matrix(rounding, [weight.cpu()], [None]) if rounding else _unrounded(target, weight)
    return DraftHead(tokens.to(target.device), product)


def from_targets_head(target: TextStack) -> DraftHead:
    """A CPU reads some blocks of it, in 4 bits if it can. A card reads all of it in 4 bits, which suits a graph."""
    head, device, rounding = target.head, target.device, integer_kernels(target)
    tokens = torch.arange(target.vocabulary, device=device)

    def whole(hidden: Tensor) -> Tensor:
        return torch.as_tensor(head(hidden[None])[0].to(device))  # a hook expects a batch

    def packed_part(ids: range) -> Product:
        return RoundedMatrix(rounding, head.part(ids), 4) if rounding else head.part(ids)

    def plain_part(ids: range) -> Product:
        return partial(linear, weight=head.weight.detach()[ids.start : ids.stop])

    if isinstance(head, PackedMatrix) and head.bias is None:
        return BlockedHead(tokens, whole, packed_part)
    if not (is_plain_linear(head, device.type) and head.weight.device == device and head.bias is None):
        return DraftHead(tokens, whole)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return DraftHead(tokens, Int4Linear(head))
    may_be_graphed = target.queues or device.type == "cuda"  # the draft step can be, even if the target is not
    return DraftHead(tokens, whole) if may_be_graphed else BlockedHead(tokens, whole, plain_part)
