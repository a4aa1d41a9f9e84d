"""What a drafter is told, and what it gives back."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch
from torch import Tensor

from parallelvlm.engine.sampling import Sampler
from parallelvlm.models import PromptLayout
from parallelvlm.runtime.cache import KVCache
from parallelvlm.stats import Monitor

if TYPE_CHECKING:
    from parallelvlm.drafting.device import DeviceDraft

State = TypeVar("State")


@dataclass(frozen=True)
class Draft:
    """A tree of guesses under the anchor, the newest emitted token. An empty one is a plain step.

    The target verifies it as rows: the anchor is row 0, and `tokens[i]` is row i + 1.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # the row that each token follows, always an earlier one
    chances: Sequence[float] = ()  # that each token is accepted, if the drafter can tell

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Draft":
        return cls(tokens, range(len(tokens)))

    @classmethod
    def grow(cls, root: State, branches: Callable[[State], Iterable[tuple[int, float, State]]], size: int) -> "Draft":
        """The `size` likeliest paths, best first. `branches` gives each next token, its chance, and its state."""
        tokens: list[int] = []
        parents: list[int] = []
        chances: list[float] = []
        frontier: list[tuple[float, int, int, State]] = []
        state, chance = root, 1.0
        while len(tokens) < size:
            for token, odds, after in branches(state):
                heapq.heappush(frontier, (-chance * odds, len(tokens), token, after))
            if not frontier:
                break
            negated, parent, token, state = heapq.heappop(frontier)
            chance = -negated
            tokens.append(token)
            parents.append(parent)
            chances.append(chance)
        return cls(tokens, parents, chances)

    @classmethod
    def union(cls, trees: Sequence[tuple["Draft", float]], size: int) -> "Draft":
        """The likeliest paths of several trees, each with a factor for its odds. Agreement makes a token likelier."""

        def branches(rows: dict[int, int]) -> Iterator[tuple[int, float, dict[int, int]]]:
            misses: dict[int, float] = {}
            onward: dict[int, dict[int, int]] = {}  # for each token, its row in each tree that has it
            for index, row in rows.items():
                tree, trust = trees[index]
                for child, odds in tree.children(row):
                    token = tree.tokens[child - 1]
                    misses[token] = misses.get(token, 1.0) * (1 - min(trust * odds, 0.99))
                    onward.setdefault(token, {})[index] = child
            total = max(1.0, len(misses) - sum(misses.values()))
            return ((token, (1 - miss) / total, onward[token]) for token, miss in misses.items())

        return cls.grow(dict.fromkeys(range(len(trees)), 0), branches, size)

    def read(self) -> "Draft":
        """As a `DeviceDraft` has it."""
        return self

    def children(self, row: int) -> list[tuple[int, float]]:
        """The rows that follow one, each with its chance of being accepted if that one is."""
        reach = max(self.chances[row - 1], 1e-30) if row else 1.0
        return [
            (child, self.chances[child - 1] / reach) for child, parent in enumerate(self.parents, 1) if parent == row
        ]

    def likeliest(self, row: int) -> list[int]:
        """The rows of the likeliest path below one."""
        path = [row]
        while path[-1] in self.parents:
            below = [row for row, parent in enumerate(self.parents, 1) if parent == path[-1]]
            path.append(max(below, key=lambda row: self.chances[row - 1]) if self.chances else below[0])
        return path[1:]

    def first(self, size: int) -> "Draft":
        """The best smaller tree, if this one was grown."""
        return Draft(self.tokens[:size], self.parents[:size], self.chances[:size])

    def child(self, row: int, token: int) -> int | None:
        pairs = enumerate(zip(self.parents, self.tokens, strict=True), 1)
        return next((child for child, pair in pairs if pair == (row, token)), None)

    def depths(self) -> list[int]:
        """For each row, how far past the anchor it stands."""
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent] + 1)
        return depths

    def mask(self) -> Tensor | None:
        """[rows, rows]: each row sees itself and its ancestors. None for a chain, where that is the causal mask."""
        if all(parent == row for row, parent in enumerate(self.parents)):
            return None
        seen = torch.eye(len(self) + 1, dtype=torch.bool).numpy()
        for row, parent in enumerate(self.parents, 1):
            seen[row] |= seen[parent]
        return torch.from_numpy(seen)


@dataclass(frozen=True)
class DraftContext:
    """What there is to know at the start of an answer."""

    ids: list[int]  # the conversation so far
    sampler: Sampler  # a drafter that scores tokens picks with this, and so shares the target's noise
    layout: PromptLayout
    keep: Callable[[], Tensor]  # prunes, once for a video: [layout rows], True for text and for kept visual rows
    cache: KVCache  # the target's
    monitor: Monitor


class Drafter(Protocol):
    name: str

    def start(self, context: DraftContext) -> None:
        """Begins an answer. It is called during the target's prefill, so slow work belongs on another thread."""

    def propose(self, size: int) -> "Draft | DeviceDraft":
        """At most `size` guesses at what follows the committed tokens."""

    def commit(self, tokens: Sequence[int]) -> None:
        """The target has emitted these, whoever drafted them."""

    def close(self) -> None:
        """Ends an answer, and with it any thread."""


class Listener(Protocol):
    """A drafter that reads the target's hidden states is one of these too."""

    def rewind(self, rows: int) -> None:
        """The target is about to prefill, keeping its first `rows` rows."""

    def tap(self, layer: int, hidden: Tensor) -> None:
        """Sees each layer's output in each pass of the target."""

    def verified(self, draft: Draft, rows: Sequence[int]) -> None:
        """Of the last pass, over `draft`, the target kept these rows."""
