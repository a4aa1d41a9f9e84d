"""Chooses each round's drafter, draft size and schedule: whichever promises the most tokens for the time.

A rate is in tokens per plain step, so plain decoding has rate 1.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from parallelvlm.costs import PassCosts, Recent, Tally
from parallelvlm.drafters import Brief, Draft, Drafter
from parallelvlm.drafters.chain import ChainDrafter, Writer
from parallelvlm.options import DraftOptions

LARGEST_TUNED_SIZE = 15
WORTH_DRAFTING = 1.03  # a smaller promised gain is within the error of the estimates
WAGER = 0.02  # the share of the decode time that may be staked on starting an unproven drafter
PROVEN_TRIALS = 16


def sequential_rate(agreement: float, size: int, step: float, passes: Sequence[float]) -> float:
    """`step` is the drafter's cost for a token, and `passes` the target's by rows."""
    return sum(agreement**depth for depth in range(size + 1)) / (passes[size + 1] + size * step)


def overlapped_rate(agreement: float, size: int, step: float, passes: Sequence[float]) -> float:
    """Rounds with nothing pending and rounds with a window pending come in the ratio 1 - a^size to a."""
    seconds = (1 - agreement**size) * max(passes[1], size * step) + agreement * max(passes[size], size * step)
    return sum(agreement**depth for depth in range(size)) / seconds


class Plan(NamedTuple):
    rate: float
    size: int
    overlapped: bool = False


@dataclass
class Chain:
    """A token-by-token drafter at hand for one answer. Costs are in plain steps: priors at first, then measured."""

    writer: Writer
    agreement: Tally
    step: float
    crowding: float  # how much the drafter and the target slow each other when they run at once
    startup: float = 0.0  # what the target's prefill will not hide
    steps: dict[bool, Recent] = field(init=False)  # by whether the schedule is overlapped
    drag: Recent = field(init=False)  # on the target's pass, when it is

    def __post_init__(self) -> None:
        self.steps = {False: Recent(self.step), True: Recent(self.step * self.crowding)}
        self.drag = Recent(self.crowding)


class Tree(NamedTuple):
    """A drafter that proposes a whole tree at once, with a chance for each node."""

    drafter: Drafter
    trust: Tally  # tokens accepted over tokens promised


class Pilot:
    """Stands between the loop and the drafters of one answer. A drafter that was asked for by name always drafts."""

    def __init__(self, options: DraftOptions, costs: PassCosts | None) -> None:
        self._options, self._costs, self._forced = options, costs, options.drafter != "auto"
        self._tree: Tree | None = None
        self._chains: dict[ChainDrafter, Chain] = {}
        self._offer = Draft()  # the whole tree of this round, before any cut
        self._driving: ChainDrafter | None = None
        self._rounds: Counter[tuple[str, str]] = Counter()

    def start(self, brief: Brief, tree: Tree | None, chains: Sequence[Chain]) -> None:
        self._tree = tree
        if tree:
            tree.drafter.start(brief)
        steps = brief.sampler.max_new_tokens - 1
        for chain in chains:
            plan = self._plan(chain, max(steps, 1))
            stake = steps * (1 - 1 / plan.rate)  # at most what it would save
            if chain.agreement.trials < PROVEN_TRIALS:
                stake = min(stake, steps * WAGER)
            if steps and (self._forced or chain.startup == 0 or chain.startup < stake):
                drafter = ChainDrafter(chain.writer, plan.size)
                self._chains[drafter] = chain
                drafter.start(brief)

    def propose(self, room: int) -> Draft:
        """A draft of at most `room` tokens."""
        self._offer, self._driving = Draft(), None
        if not room:
            return Draft()
        best, draft, name = Plan(0 if self._forced else WORTH_DRAFTING, 0), Draft(), "none"
        if self._tree:
            self._offer = self._tree.drafter.propose(min(room, self._options.draft_size or LARGEST_TUNED_SIZE))
            if self._offer and (plan := self._cut(self._offer, self._tree.trust.value)).rate > best.rate:
                best, draft, name = plan, self._offer.first(plan.size), self._tree.drafter.name
        for drafter, chain in self._chains.items():
            if (plan := self._plan(chain, room)).rate > best.rate:
                best, self._driving = plan, drafter
        if self._driving:
            self._driving.overlapped = best.overlapped
            draft, name = self._driving.propose(best.size), self._driving.name
        if name != "none":
            self._rounds[name, "overlapped" if best.overlapped else "sequential"] += 1
        return draft

    def commit(self, tokens: Sequence[int], rows: int = 0, seconds: float = 0.0) -> None:
        """The target emitted `tokens`, from a pass of `rows` rows that took `seconds`, or from its prefill."""
        if self._tree:
            self._tree.trust.add(*_score(self._offer, tokens))
            self._tree.drafter.commit(tokens)
        for drafter, chain in self._chains.items():
            drafter.commit(tokens)
            right, wrong = drafter.judged
            chain.agreement.add(right, right + wrong)
        if not (rows and self._costs):
            return
        driving, step = self._driving, self._costs.step_seconds
        if driving and driving.step_seconds:
            self._chains[driving].steps[driving.overlapped].add(driving.step_seconds / step)
        if driving and driving.overlapped:
            self._chains[driving].drag.add(seconds / step / self._costs.curve()[rows])
        else:
            self._costs.record(rows, seconds)

    def close(self) -> None:
        for drafter in self._chains:
            drafter.close()

    @property
    def choice(self) -> tuple[str, str]:
        """The drafter and the schedule of most rounds that had one."""
        idle = (self._options.drafter if self._forced else "none", "sequential")
        return max(self._rounds, key=self._rounds.__getitem__, default=idle)

    def _sizes(self, room: int) -> range:
        largest = min(room, self._options.draft_size or LARGEST_TUNED_SIZE)
        return range(largest if self._options.draft_size else 1, largest + 1)

    def _cut(self, tree: Draft, trust: float) -> Plan:
        assert self._costs
        passes = self._costs.curve()
        tokens = list(accumulate((min(1.0, trust * chance) for chance in tree.chances), initial=1.0))
        return max(Plan(tokens[size] / passes[size + 1], size) for size in self._sizes(len(tree)))

    def _plan(self, chain: Chain, room: int) -> Plan:
        assert self._costs
        passes, agreement, plans = self._costs.curve(), chain.agreement.value, []
        if self._options.schedule != "overlapped":
            step = chain.steps[False].value
            plans += [Plan(sequential_rate(agreement, size, step, passes), size) for size in self._sizes(room)]
        if self._options.schedule != "sequential":
            step, passes = chain.steps[True].value, [cost * chain.drag.value for cost in passes]
            plans += [Plan(overlapped_rate(agreement, size, step, passes), size, True) for size in self._sizes(room)]
        return max(plans)


def _score(tree: Draft, tokens: Sequence[int]) -> tuple[float, float]:
    """How many of the emitted tokens a tree foresaw, and how many it promised to. It need not have been verified."""
    row, foreseen, promised = 0, 0, 0.0
    for token in tokens:
        reach = tree.chances[row - 1] if row else 1.0
        promised += (
            sum(chance for chance, parent in zip(tree.chances, tree.parents, strict=True) if parent == row) / reach
        )
        if (child := tree.child(row, token)) is None:
            break
        row, foreseen = child, foreseen + 1
    return foreseen, promised
