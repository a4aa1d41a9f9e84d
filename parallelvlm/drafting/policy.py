"""Chooses each round's drafter, draft size and schedule: whichever promises the most tokens for the time.

A rate is in tokens per plain step, so plain decoding has rate 1.
"""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from parallelvlm.drafting import DeviceDraft, Draft, DraftContext, Drafter, Listener
from parallelvlm.drafting.chain import ChainDrafter, Writer
from parallelvlm.drafting.costs import PassCosts, Recent, Tally
from parallelvlm.options import MAX_DRAFT_SIZE, DraftOptions
from parallelvlm.runtime.placement import Ranks

LONGEST_CHAIN = 15
DEAREST_PASS = 2.0  # a tree may grow until its pass costs this many plain steps: a few nodes on a CPU, dozens on a GPU
SMALLEST_BUDGET = 3
GAIN_PER_COST = 3  # a tree drafter is benched if it foresees fewer tokens than this for each step that it costs
RETRYING = 0.005  # the share of the decode time that goes to trying a benched one again
WORTH_DRAFTING = 1.03  # a smaller promised gain is within the error of the estimates
WAGER = 0.02  # the share of the decode time that may be staked on starting an unproven drafter
PROVEN_TRIALS = 16
FORECAST_MEMORY = 0.8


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
    can_overlap: bool = True
    steps: dict[bool, Recent] = field(init=False)  # by whether the schedule is overlapped
    drag: Recent = field(init=False)  # on the target's pass, when it is

    def __post_init__(self) -> None:
        self.steps = {False: Recent(self.step), True: Recent(self.step * self.crowding)}
        self.drag = Recent(self.crowding)


@dataclass
class TreeRecord:
    """How a drafter that proposes a whole tree at once, with a chance for each node, has been doing."""

    trust: Tally = field(default_factory=lambda: Tally(1.0))  # tokens foreseen over tokens promised
    gain: Tally = field(default_factory=lambda: Tally(1.0))  # tokens foreseen in a round
    # Of proposing, in plain steps. The least of late, since a GPU's first few proposals each capture a graph.
    cost: Recent = field(default_factory=lambda: Recent(0.0, min))
    # The usual chance of its best node, its second best and so on: all there is to cut an unread tree by.
    forecast: list[float] = field(default_factory=lambda: [0.5 / rank for rank in range(1, MAX_DRAFT_SIZE + 1)])
    benched_rounds: int = 0

    def plays(self) -> bool:
        """Whether it proposes in this round. Its cost is known only from trying it, so no bench is for ever."""
        earns = self.gain.value > GAIN_PER_COST * self.cost.value
        self.benched_rounds = (
            0 if earns or self.benched_rounds * RETRYING >= self.cost.value else self.benched_rounds + 1
        )
        return not self.benched_rounds

    def score(self, tree: Draft, tokens: Sequence[int]) -> None:
        """The tree need not have been verified: the emitted tokens show what it foresaw."""
        row, foreseen, promised = 0, 0, 0.0
        for token in tokens:
            promised += sum(odds for _, odds in tree.children(row))
            if (child := tree.child(row, token)) is None:
                break
            row, foreseen = child, foreseen + 1
        self.trust.add(foreseen, promised)
        self.gain.add(foreseen, bool(tree))
        for rank, chance in enumerate(tree.chances):
            self.forecast[rank] += (1 - FORECAST_MEMORY) * (chance - self.forecast[rank])


class DraftPolicy:
    """Stands between the loop and the drafters of one answer. A drafter that was asked for by name always drafts.

    Its choices rest on timings, so under tensor parallelism the `ranks` agree on each before they act on it.
    They agree on the host, so there a draft is read at once.
    """

    def __init__(
        self, options: DraftOptions, costs: PassCosts, listener: Listener | None = None, ranks: Ranks | None = None
    ) -> None:
        ranks = ranks or Ranks()
        self._agree, self._alone = ranks.agree, ranks.count == 1
        self._options, self._costs, self._forced = options, costs, options.drafter != "auto"
        self.listener = listener
        self._trees: Mapping[Drafter, TreeRecord] = {}
        self._chains: dict[ChainDrafter, Chain] = {}
        self._offers: dict[Drafter, Draft | DeviceDraft] = {}  # this round's whole trees, before they are cut
        self._spent: dict[Drafter, float] = {}  # the host's seconds on each
        self._unread: list[DeviceDraft] = []  # the target's pass queues up behind these
        self._proposed = 0.0  # when the draft was handed over
        self._driving: ChainDrafter | None = None
        self._rounds: Counter[tuple[str, str]] = Counter()

    def start(self, context: DraftContext, trees: Mapping[Drafter, TreeRecord], chains: Sequence[Chain]) -> None:
        self._trees, self._now = trees, context.monitor.now
        steps = context.sampler.max_new_tokens - 1
        for chain in chains:
            plan = self._plan(chain, max(steps, 1), self._costs.curve())
            stake = steps * (1 - 1 / plan.rate)  # at most what it would save
            if chain.agreement.trials < PROVEN_TRIALS:
                stake = min(stake, steps * WAGER)
            if steps and (self._forced or self._agree(chain.startup == 0 or chain.startup < stake)):
                self._chains[ChainDrafter(chain.writer, plan.size)] = chain
        for drafter in (*self._trees, *self._chains):
            drafter.start(context)

    def propose(self, room: int) -> Draft | DeviceDraft:
        """A draft of at most `room` tokens."""
        draft = self._choose(room)
        self._proposed = time.perf_counter()
        return draft

    def _choose(self, room: int) -> Draft | DeviceDraft:
        self._offers, self._spent, self._unread, self._driving = {}, {}, [], None
        if not (room and (self._trees or self._chains)):
            return Draft()
        passes = self._costs.curve()
        draft, rate = self._best_tree(room, passes)
        best = Plan(0 if self._forced else max(rate, WORTH_DRAFTING), 0)
        plans = [self._plan(chain, room, passes) for chain in self._chains.values()]
        draft, best, plans = self._agree((draft, best, plans))
        for drafter, plan in zip(self._chains, plans, strict=True):
            if plan.rate > best.rate:
                best, self._driving = plan, drafter
        if self._driving:
            self._driving.overlapped = best.overlapped
            self._rounds[self._driving.name, "overlapped" if best.overlapped else "sequential"] += 1
            return self._agree(self._taken(self._driving.propose(best.size)))
        if draft:
            self._rounds[next(drafter.name for drafter, offer in self._offers.items() if offer), "sequential"] += 1
        return draft

    def commit(self, tokens: Sequence[int], rows: int = 0, seconds: float = 0.0) -> None:
        """The target emitted `tokens`, from a pass of `rows` rows that took `seconds`, or from its prefill."""
        lag = max((draft.host_copy.lag(self._proposed) for draft in self._unread), default=0.0)  # no part of the pass
        seconds -= lag if lag < seconds else 0.0
        for tree, record in self._trees.items():
            if isinstance(offer := self._offers.get(tree, Draft()), DeviceDraft):
                record.cost.add((self._spent[tree] + offer.host_copy.lag()) / self._costs.step_seconds)
            record.score(offer.read(), tokens)
            tree.commit(tokens)
        for drafter, chain in self._chains.items():
            drafter.commit(tokens)
            right, wrong = drafter.judged
            chain.agreement.add(right, right + wrong)
        driving, step = self._driving, self._costs.step_seconds
        if driving and driving.step_seconds:
            self._chains[driving].steps[driving.overlapped].add(driving.step_seconds / step)
        if driving and driving.overlapped:
            self._chains[driving].drag.add(seconds / step / self._costs.curve()[rows])
        elif rows:
            self._costs.record(rows, seconds)

    def close(self) -> None:
        with ExitStack() as closing:  # one that raises does not keep the others open
            for drafter in (*self._trees, *self._chains):
                closing.callback(drafter.close)

    @property
    def choice(self) -> tuple[str, str]:
        """The drafter and the schedule of most rounds that had one."""
        idle = (self._options.drafter if self._forced else "none", "sequential")
        return max(self._rounds, key=self._rounds.__getitem__, default=idle)

    def _taken(self, draft: Draft | DeviceDraft) -> Draft | DeviceDraft:
        if isinstance(draft, DeviceDraft) and self._alone:
            self._unread.append(draft)
            return draft
        return draft.read()

    def _sizes(self, largest: int) -> range:
        fixed = self._options.draft_size
        return range(min(fixed, largest), min(fixed, largest) + 1) if fixed else range(1, largest + 1)

    def _best_tree(self, room: int, passes: Sequence[float]) -> tuple[Draft | DeviceDraft, float]:
        """Joins the trees of the drafters that earn their cost, and cuts where a node stops paying for its row."""
        affordable = max(SMALLEST_BUDGET, bisect_right(passes, DEAREST_PASS) - 2)
        budget, spent = min(room, self._options.draft_size or affordable), 0.0
        for drafter, record in self._trees.items():
            if self._forced or self._agree(record.plays()):
                began = self._now()
                self._offers[drafter] = self._taken(drafter.propose(budget))
                self._spent[drafter] = self._now() - began
                if isinstance(self._offers[drafter], Draft):  # else the device's part is known only after the round
                    record.cost.add(self._spent[drafter] / self._costs.step_seconds)
                spent += record.cost.value
        offers = [(offer, self._trees[drafter]) for drafter, offer in self._offers.items()]
        tree = Draft.union(
            [(offer, record.trust.value) for offer, record in offers if isinstance(offer, Draft)], budget
        )
        nodes, unread = [(chance, False) for chance in tree.chances], None
        for offer, record in offers:
            if isinstance(offer, DeviceDraft):  # there is at most one, and it goes beside the others
                nodes += [(min(chance * record.trust.value, 1), True) for chance in record.forecast[: len(offer)]]
                unread = offer
        nodes = sorted(nodes, reverse=True)[:budget]
        tokens = list(accumulate((chance for chance, _ in nodes), initial=1.0))
        sizes = [*self._sizes(len(nodes)), *([] if self._forced and nodes else [0])]
        rate, size = max((tokens[size] / (passes[size + 1] + spent), size) for size in sizes)
        count = sum(is_unread for _, is_unread in nodes[:size])
        return unread.first(count, tree.first(size - count)) if unread and count else tree.first(size), rate

    def _plan(self, chain: Chain, room: int, passes: Sequence[float]) -> Plan:
        agreement, plans = chain.agreement.value, []
        sizes = self._sizes(min(room, self._options.draft_size or LONGEST_CHAIN))
        schedule = self._options.schedule if chain.can_overlap else "sequential"
        if schedule != "overlapped":
            plans += [Plan(sequential_rate(agreement, size, chain.steps[False].value, passes), size) for size in sizes]
        if schedule != "sequential":
            step, passes = chain.steps[True].value, [cost * chain.drag.value for cost in passes]
            plans += [Plan(overlapped_rate(agreement, size, step, passes), size, True) for size in sizes]
        return max(plans)
