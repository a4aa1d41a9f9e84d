"""What a drafter is told, and what it gives back."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from parallelvlm.drafting.history import AnswerHistory
from parallelvlm.drafting.source import DraftSource, Load
from parallelvlm.models import PromptLayout, Vlm
from parallelvlm.runtime.memory import Need
from parallelvlm.runtime.prompt import Prompt
from parallelvlm.runtime.state import SequenceState
from parallelvlm.system.timer import Timer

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
        """Returns the draft itself, so that it can stand where a `DeviceDraft` would."""
        return self

    def children(self, row: int) -> list[tuple[int, float]]:
        """The rows that follow one, each with its chance of being accepted if that one is."""
        return [(child, self.odds(child)) for child, parent in enumerate(self.parents, 1) if parent == row]

    def odds(self, row: int) -> float:
        """A row's chance of being accepted if its parent is. A draft with no chances is taken to be certain."""
        if not self.chances:
            return 1.0
        parent = self.parents[row - 1]
        return self.chances[row - 1] / (max(self.chances[parent - 1], 1e-30) if parent else 1.0)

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

    def likelier_than(self, chance: float) -> "Draft":
        """Its nodes of a higher chance, if this tree was grown."""
        return self.first(sum(own > chance for own in self.chances))

    def after(self, chain: Sequence[int]) -> "Draft":
        """This tree under the end of a chain."""
        return Draft([*chain, *self.tokens], [*range(len(chain)), *(parent + len(chain) for parent in self.parents)])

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


class Sampling(Protocol):
    """The rules of the answer. A drafter that scores tokens picks by them, and so shares the target's noise."""

    max_new_tokens: int
    seed: int | None
    temperature: float

    def best_two(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, int, float]: ...
    def guess(self, logits: Tensor, written: int, repeats: Tensor, count: int = 1) -> Tensor: ...
    def rescore(self, logits: Tensor, tokens: Tensor, written: int, repeats: Tensor) -> Tensor: ...
    def repeats(self, answer: Sequence[int]) -> Tensor: ...
    def noise_key(self, written: int) -> int: ...
    def finish_reason(self, answer: Sequence[int]) -> str | None: ...


@dataclass(frozen=True)
class DraftContext:
    """What a drafter is told about its request, before the target's prefill."""

    ids: list[int]  # the conversation so far
    sampler: Sampling
    timer: Timer
    layout: PromptLayout
    state: SequenceState  # the target's
    keep_ratio: float
    keep: Tensor  # from `start` on: [layout rows], True for text and for the visual rows that are kept
    shared: dict[str, Any]  # by drafter: what it keeps with the video's prefix, for all requests. Each has `nbytes`
    saved: Mapping[str, Any]  # by drafter: what it saved in the request that this one has its reused rows from
    reused: int
    history: AnswerHistory  # the engine's, or else this request's own
    prediction: Sequence[int] = ()  # an answer that this one is likely to resemble

    @property
    def builds_prefix(self) -> bool:
        """Whether some of its media are new. What was `saved` is then from a shorter prefix."""
        return self.reused < self.layout.end

    @property
    def kept_rows(self) -> float:
        """About how many of the prompt's rows pruning leaves."""
        return len(self.ids) - (1 - self.keep_ratio) * self.layout.visual_tokens


class Listener(Protocol):
    """It reads the target's hidden states."""

    taps: Sequence[int]  # the layers whose outputs it wants

    def observe(self, states: Tensor) -> None:
        """[rows, taps * width], from a prefill or a pass."""

    def verified(self, draft: Draft, rows: Sequence[int]) -> None:
        """Of the last pass, over `draft`, the target kept these rows."""


class Outlook(NamedTuple):
    """Tells a drafter where to stop, if it takes a step for each level of its tree."""

    trust: float = 1.0  # the factor that has made its odds come true
    agreement: float = 0.5  # the usual chance of its first choice
    least_chance: float = 0.0  # with which a node repays its step and its row


class Drafter(ABC):
    """One request's state of a drafter. With `taps`, it is a `Listener` too.

    Derive from this to propose a tree with a chance for each node, or from `ChainDrafter` to write a token at a time.
    Then add a line to `DRAFTER_CLASSES` in `options`. One with weights of its own has `recognises`, `open` and `find`.
    """

    name: ClassVar[str]
    sees_video: ClassVar[bool] = True
    scratch_rows: ClassVar[int] = 0  # the rows of the target's state that it takes as scratch
    taps: Sequence[int] = ()
    is_pruned = True  # if it sees the video: only the kept rows
    outlook: Outlook | None = None  # if it has one, the policy renews that before each `propose`

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        """Whether a `draft_model` with this config.json is of its kind."""
        return False

    @classmethod
    def open(cls, source: DraftSource) -> Load:
        """Checks a `draft_model` that it recognises, and returns what loads it."""
        raise NotImplementedError

    @classmethod
    def find(cls, source: DraftSource, by_name: bool) -> Load | None:
        """Looks for weights for `source.target` if none were given. Asked for `by_name`, it finds some or raises."""
        return None

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> Any:
        """What all of an engine's requests share, or None if it cannot serve. `models` are those loaded, by drafter."""
        return models.get(cls.name)

    @classmethod
    def needs(cls, target: Vlm, model: Any, keep_ratio: float) -> list[Need]:
        """The memory that it has yet to take for a request. `model` is its `shared_model`."""
        return []

    @abstractmethod
    def __init__(self, model: Any, context: DraftContext) -> None: ...

    @abstractmethod
    def propose(self, size: int) -> "Draft | DeviceDraft":
        """At most `size` guesses at what follows the committed tokens."""

    @abstractmethod
    def commit(self, tokens: Sequence[int]) -> None:
        """The target has emitted these, whoever drafted them."""

    def needs_scores(self, by_name: bool) -> bool:
        """Whether the prefill should score the visual rows for it."""
        return self.sees_video

    def encoded(self, prompt: Prompt) -> None:
        """The target is about to prefill these rows, which have the new media."""

    def start(self) -> None:
        """The pruning scores are in, and the target's prefill goes on. So slow work belongs on another thread."""

    def observe(self, states: Tensor) -> None:
        """Has the meaning of `Listener.observe`."""

    def verified(self, draft: Draft, rows: Sequence[int]) -> None:
        """Has the meaning of `Listener.verified`."""

    def scored(self, tokens: Sequence[int], logits: Tensor) -> None:
        """The target's logits after each row of the last pass, if this drafter was asked for a tree in that round."""

    def save(self) -> Any:
        """What a later request gets as `saved`, if anything. It has `nbytes`, and must not change afterwards."""

    def close(self) -> None:
        """The request has ended. No thread may be left."""
