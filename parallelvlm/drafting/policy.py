"""Chooses each round's drafter, draft size and schedule: whichever promises the most tokens for the time."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from parallelvlm.drafting.chain import ChainDrafter, PrefillTimes
from parallelvlm.drafting.costs import PassCosts, RowBudget, Tally
from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter
from parallelvlm.drafting.rates import ChainRecord, Plan
from parallelvlm.drafting.trees import JointTree, TreeRecord, best_size
from parallelvlm.options import DraftOptions
from parallelvlm.runtime.graphs import CaptureWatch
from parallelvlm.runtime.placement import Ranks
from parallelvlm.runtime.prompt import Prompt

LONGEST_CHAIN = 15
DEAREST_PASS = 2.0  # a tree may grow until its pass costs this many plain ones: a few nodes on a CPU, dozens on a GPU
SMALLEST_TREE = 3
WORTH_DRAFTING = 1.03  # a smaller promised gain is within the error of the estimates
FULL_PASS = 1.4  # a batch fills the machine if a second row for each request makes its pass this much dearer
NEGLIGIBLE = 0.02  # of a plain pass


class DraftPolicy:
    """Stands between the engine and the drafters of one request. A drafter that was asked for by name always drafts.

    Its choices rest on timings, so under tensor parallelism the `ranks` agree on each before they act on it.
    They agree on the host, so there a draft is read at once.
    """

    def __init__(
        self,
        options: DraftOptions,
        costs: PassCosts,
        context: DraftContext,
        trees: Mapping[Drafter, TreeRecord],
        chains: Mapping[ChainDrafter, Tally],
        ranks: Ranks,
    ) -> None:
        self._options, self._costs, self._context, self._ranks = options, costs, context, ranks
        self._forced, self._trees, self._candidates = options.drafter != "auto", trees, chains
        self._chains: dict[ChainDrafter, ChainRecord] = {}  # the candidates that were worth starting
        self._rounds: Counter[tuple[str, str]] = Counter()
        self.listeners, self.history = [drafter for drafter in trees if drafter.taps], context.history
        self._begin_round()

    def _begin_round(self) -> None:
        self._offers: dict[Drafter, Draft | DeviceDraft] = {}  # whole trees, before they are cut
        self._spent: dict[Drafter, float] = {}  # the host's seconds on each
        self._unread: list[DeviceDraft] = []  # the target's pass queues up behind these
        self._began = time.perf_counter()
        self._proposed = self._began  # when the draft was handed over
        self._driving: ChainDrafter | None = None
        self._watch = CaptureWatch()

    @property
    def _drafters(self) -> list[Drafter]:
        return [*self._trees, *self._chains]

    @property
    def needs_scores(self) -> bool:
        """Whether a drafter that may run will see only the visual rows that pruning keeps."""
        return any(drafter.needs_scores(self._forced) for drafter in (*self._trees, *self._candidates))

    def encoded(self, prompt: Prompt) -> None:
        for drafter in self._trees:
            drafter.encoded(prompt)

    def start(self, times: PrefillTimes) -> None:
        """Called once, during the target's prefill and as early as can be."""
        steps = self._context.sampler.max_new_tokens - 1
        for drafter, agreement in self._candidates.items():
            if steps and (costs := drafter.estimate(times, self._costs.step_seconds)):
                record = ChainRecord(agreement, costs)
                plan = self._plan(record, steps, self._costs.budget(1))
                if self._forced or self._ranks.agree(record.repays_startup(plan, steps)):
                    drafter.first_window, self._chains[drafter] = plan.size, record
        for each in self._drafters:
            each.start()

    @property
    def is_ready(self) -> bool:
        """False while a drafter is still at its own prefill, which `commit` would wait for."""
        return not any(drafter.is_prefilling for drafter in self._chains)

    def propose(self, room: int, budget: RowBudget) -> Draft | DeviceDraft:
        """A draft of at most `room` tokens, within this request's share of the pass."""
        self._begin_round()
        room = min(room, budget.draft_size)
        may_draft = room and self._drafters and (self._forced or not self._ranks.agree(_fills_machine(budget)))
        chosen = self._choose(room, budget) if may_draft else Draft()
        self._proposed = time.perf_counter()
        return chosen

    def cut(self, tree: Draft, budget: RowBudget) -> Draft:
        """Keeps the nodes that pay for their rows, in a tree that was grown again after `propose`."""
        spent = (time.perf_counter() - self._began) / self._costs.step_seconds
        size = best_size(tree.chances, self._tree_sizes(len(tree)), budget.passes, spent)[1]
        return self._ranks.agree(tree.first(size))

    def _choose(self, room: int, budget: RowBudget) -> Draft | DeviceDraft:
        """The best tree, unless a token-by-token drafter promises more."""
        tree, rate = self._best_tree(room, budget)
        best = Plan(0 if self._forced else max(rate, WORTH_DRAFTING / budget.plain), 0)
        plans = [self._plan(record, room, budget) for record in self._chains.values()]
        tree, best, plans = self._ranks.agree((tree, best, plans))
        for drafter, plan in zip(self._chains, plans, strict=True):
            if plan.rate > best.rate and drafter.prepare():
                best, self._driving = plan, drafter
        if self._driving:
            self._rounds[self._driving.name, "overlapped" if best.overlapped else "sequential"] += 1
            return self._ranks.agree(self._taken(self._drive(self._driving, best, room, budget)))
        if tree:
            self._rounds[next(drafter.name for drafter, offer in self._offers.items() if offer), "sequential"] += 1
        return tree

    def _drive(self, drafter: ChainDrafter, plan: Plan, room: int, budget: RowBudget) -> Draft | DeviceDraft:
        drafter.overlapped = plan.overlapped
        if not plan.is_tree:
            return drafter.propose(plan.size)
        # One more level pays if the chance of reaching it is above the tokens that its time would bring elsewhere.
        step, passes = self._chains[drafter].steps[False].value, budget.passes
        two_rows = (passes[2 * plan.size + 1] - passes[1]) / plan.size
        tree = drafter.propose_tree(plan.size, min(room, LONGEST_CHAIN), min((step + two_rows) * plan.rate, 1))
        if isinstance(tree, DeviceDraft) or not tree:
            return tree
        spent = step * max(tree.depths())
        return tree.first(best_size(tree.chances, range(1, min(len(tree), room) + 1), passes, spent)[1])

    def _best_tree(self, room: int, budget: RowBudget) -> tuple[Draft | DeviceDraft, float]:
        """Joins the trees of the drafters that earn their cost, and cuts where a node stops paying for its row."""
        affordable = max(SMALLEST_TREE, bisect_right(budget.passes, DEAREST_PASS * budget.plain) - 2)
        largest = min(room, self._options.draft_size or affordable)
        for drafter, record in self._trees.items():
            if self._forced or self._ranks.agree(_is_worth_asking(record, largest, budget)):
                if drafter.outlook:
                    outlook = record.outlook(largest, budget.passes, is_sized=bool(self._options.draft_size))
                    drafter.outlook = self._ranks.agree(outlook)
                self._ask(drafter, largest)
        offers = [(offer, self._trees[drafter]) for drafter, offer in self._offers.items()]
        tree, spent = JointTree.of(offers, largest), sum(record.cost.value for _, record in offers)
        rate, size = best_size(tree.chances, self._tree_sizes(len(tree.nodes)), budget.passes, spent)
        return tree.first(size), rate

    def _ask(self, drafter: Drafter, size: int) -> None:
        began = self._context.timer.now()
        self._offers[drafter] = self._taken(drafter.propose(size))
        self._spent[drafter] = self._context.timer.now() - began
        is_whole = isinstance(self._offers[drafter], Draft)  # else the device's part is known only after the round
        if is_whole and not self._watch.saw_capture:
            self._trees[drafter].cost.add(self._spent[drafter] / self._costs.step_seconds)

    def _plan(self, record: ChainRecord, room: int, budget: RowBudget) -> Plan:
        schedule = self._options.schedule
        if schedule == "auto" and budget.requests > 1:  # a thread for each request would crowd the target out
            schedule = "sequential"
        largest = min(room, self._options.draft_size or LONGEST_CHAIN)
        trees = (
            [] if self._options.draft_size or schedule == "overlapped" else record.tree_plans(largest, budget.passes)
        )
        best = max([record.plan(self._sizes(largest), schedule, budget.passes), *trees])
        if trees and record.costs.ends_its_tree and not best.overlapped:
            return max(trees)._replace(rate=best.rate)
        return best

    def _sizes(self, largest: int) -> range:
        fixed = self._options.draft_size
        return range(min(fixed, largest), min(fixed, largest) + 1) if fixed else range(1, largest + 1)

    def _tree_sizes(self, nodes: int) -> list[int]:
        return [*self._sizes(nodes), *([] if self._forced and nodes else [0])]

    def _taken(self, draft: Draft | DeviceDraft) -> Draft | DeviceDraft:
        if isinstance(draft, DeviceDraft) and self._ranks.count == 1:
            self._unread.append(draft)
            return draft
        return draft.read()

    def scored(self, tokens: Sequence[int], logits: Tensor) -> None:
        """The target's logits after each row of a pass."""
        for drafter in self._offers:
            drafter.scored(tokens, logits)

    def commit(self, tokens: Sequence[int], rows: int = 0, seconds: float = 0.0) -> None:
        """The target emitted `tokens`. If that was in a pass of this request alone, it had `rows` in `seconds`."""
        for tree, record in self._trees.items():
            offer = self._offers.get(tree, Draft()).read()
            record.score(offer, tokens)
            if offer and tree.outlook:
                record.steps.add(max(offer.depths()))
            tree.commit(tokens)
        for drafter, chain in self._chains.items():
            drafter.commit(tokens)
            right, wrong = drafter.judged
            chain.agreement.add(right, right + wrong)
        if not self._watch.saw_capture:
            self._record_times(rows, seconds)

    def _record_times(self, rows: int, seconds: float) -> None:
        for tree, offer in self._offers.items():
            if isinstance(offer, DeviceDraft):
                self._trees[tree].cost.add((self._spent[tree] + offer.host_copy.lag()) / self._costs.step_seconds)
        if (driving := self._driving) and driving.step_seconds:
            self._chains[driving].steps[driving.overlapped].add(driving.step_seconds / self._costs.step_seconds)
        if rows:
            self._record_pass(rows, seconds)

    def _record_pass(self, rows: int, seconds: float) -> None:
        lag = max((draft.host_copy.lag(self._proposed) for draft in self._unread), default=0.0)  # no part of the pass
        seconds -= lag if lag < seconds else 0.0
        if self._driving and self._driving.overlapped:
            self._chains[self._driving].drag.add(seconds / self._costs.step_seconds / self._costs.curve()[rows])
        else:
            self._costs.record(rows, seconds)

    def save(self) -> dict[str, Any]:
        """Each drafter's state, for a later request that reuses this one's rows."""
        return {drafter.name: saved for drafter in self._drafters if (saved := drafter.save())}

    def close(self) -> None:
        with ExitStack() as closing:  # one that raises does not keep the others open
            for drafter in self._drafters:
                closing.callback(drafter.close)

    def is_pruned(self, name: str) -> bool:
        return all(drafter.is_pruned for drafter in self._drafters if drafter.name == name)

    @property
    def choice(self) -> tuple[str, str]:
        """The drafter and the schedule of most rounds that had one."""
        idle = (self._options.drafter if self._forced else "none", "sequential")
        return max(self._rounds, key=self._rounds.__getitem__, default=idle)


def _fills_machine(budget: RowBudget) -> bool:
    """Then even asking the drafters would cost more than they bring."""
    return budget.requests > 1 and budget.passes[2] > FULL_PASS * budget.plain


def _is_worth_asking(record: TreeRecord, size: int, budget: RowBudget) -> bool:
    """In a batch, a drafter's own time is not shared as the pass is."""
    is_free = record.cost.value < NEGLIGIBLE * budget.plain
    pays = budget.requests == 1 or is_free or record.usual_rate(size, budget.passes) > WORTH_DRAFTING / budget.plain
    return pays and record.plays()
