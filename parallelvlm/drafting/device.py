"""Drafts that stay on the device. The target's pass queues up behind them, so a round waits only for its logits."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from parallelvlm.drafting.protocol import Draft, Sampling
from parallelvlm.runtime import ops
from parallelvlm.runtime.stack import Ids, TextStack


class DeviceDraft:
    """A `Draft`'s fields as tensors. A copy follows them to the host, and has arrived when the target's logits have."""

    def __init__(self, tokens: Tensor, parents: Tensor, *chances: Tensor) -> None:
        self._tokens, self._parents, self.host_copy = tokens, parents, ops.AsyncHostCopy(tokens, parents, *chances)
        self._known, self._size = Draft(), len(tokens)

    def __len__(self) -> int:
        return len(self._known) + self._size

    @classmethod
    def chain(cls, tokens: Tensor) -> "DeviceDraft":
        return cls(tokens, torch.arange(len(tokens), device=tokens.device))

    def with_siblings(self, tokens: Tensor) -> "DeviceDraft":
        """This chain, with another token beside each of its last ones."""
        parents = torch.cat([self._parents, self._parents[-len(tokens) :]])
        return DeviceDraft(torch.cat([self._tokens, tokens]), parents)

    def first(self, size: int, beside: Draft) -> "DeviceDraft":
        """Its first nodes, in the rows after those of a tree that the host has."""
        cut = copy.copy(self)
        cut._known, cut._size = beside, min(size, self._size)
        return cut

    def rows(self, anchor: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The pass's ids, and its mask: each row sees itself and its ancestors."""
        known, own = self._known, self._parents[: self._size].to(device)
        ids = torch.cat([ops.to_device([anchor, *known.tokens], device), self._tokens[: self._size].to(device)])
        above = torch.cat([ops.to_device([0, *known.parents], device), own + (own > 0) * len(known)])
        seen = torch.eye(len(ids), dtype=torch.bool, device=device)
        for _ in range(len(self).bit_length()):  # each turn looks twice as far up
            seen, above = seen | seen[above], above[above]
        return ids, seen

    def read(self) -> Draft:
        """Where both trees hold a path, what follows it goes under the first one's row, which has the same state."""
        tokens, parents, *chances = (tensor[: self._size].tolist() for tensor in self.host_copy.open())
        known, rows = self._known, [0]
        odds = [*known.chances, *chances[0]] if chances else []
        for row, (token, parent) in enumerate(zip(tokens, parents, strict=True), len(known) + 1):
            rows.append(known.child(rows[parent], token) or row)
            if odds:
                odds[rows[-1] - 1] = max(odds[rows[-1] - 1], odds[row - 1])
        return Draft([*known.tokens, *tokens], [*known.parents, *(rows[parent] for parent in parents)], odds)


def likeliest_paths(tokens: Tensor, odds: Tensor, size: int, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    """`Draft.grow` over a block's candidates: `tokens` [slot, candidate], `odds` [slot, candidate before, candidate].

    No path is likelier than its start, so the best `size` of each length hold the best `size` of all.
    """
    following = odds.topk(min(branches, odds.shape[-1]))
    chance, candidate, first = odds.new_ones(1), tokens.new_zeros(1), 0  # the anchor is node 0
    nodes = []
    for slot in range(len(tokens)):
        reach = (chance[:, None] * following.values[slot, candidate]).flatten()
        best = reach.topk(min(size, len(reach)))
        parent, first = first + best.indices // following.values.shape[-1], first + len(chance)
        chance, candidate = best.values, following.indices[slot, candidate].flatten()[best.indices]
        nodes.append((tokens[slot, candidate], parent, chance))
    ids, parents, chances = map(torch.cat, zip(*nodes, strict=True))
    order = chances.argsort(descending=True, stable=True)[:size]  # so a parent comes before a child as likely
    rows = torch.zeros_like(ids).scatter(0, order, torch.arange(1, len(order) + 1, device=ids.device))
    return ids[order], pad(rows, (1, 0))[parents[order]], chances[order]


def continuation(
    stack: TextStack, extend: Callable[[Ids], Tensor], fresh: list[int], answer: list[int], sampler: Sampling
) -> Iterator[int | Tensor]:
    """The tokens after `answer`, of which `extend` has yet to be given the `fresh` ones.

    If the stack's passes are queued, so are the picks, and each token is a tensor [1] that the host has not read.
    """
    if not stack.queues:
        while True:
            fresh = [sampler.best_two(extend(fresh)[0], answer)[0]]
            answer = answer + fresh
            yield fresh[0]
    given: Ids = fresh
    written, repeats = len(answer), ops.to_device(sampler.repeats(answer), stack.device)
    while True:
        given = sampler.guess(extend(given)[0].to(stack.device), written, repeats)
        written, repeats = written + 1, torch.cat([repeats, given])
        yield given
