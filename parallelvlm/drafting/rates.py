"""What drafting a token at a time promises. A rate is in tokens for each plain step of a lone request."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from parallelvlm.drafting.chain import ChainCosts
from parallelvlm.drafting.costs import Recent, Tally

WAGER = 0.02  # the share of the decode time that may be staked on starting an unproven drafter
PROVEN_TRIALS = 16


def sequential_rate(agreement: float, size: int, step: float, passes: Sequence[float]) -> float:
    """`step` is the drafter's cost for a token, and `passes` the target's by rows."""
    return sum(agreement**depth for depth in range(size + 1)) / (passes[size + 1] + size * step)


def tree_rate(agreement: float, runner_up: float, depth: int, step: float, passes: Sequence[float]) -> float:
    """A chain with a second guess beside each token, which is right in the share `runner_up` of the misses."""
    either = agreement + (1 - agreement) * runner_up
    return (1 + either * sum(agreement**level for level in range(depth))) / (passes[2 * depth + 1] + depth * step)


def overlapped_rate(agreement: float, size: int, step: float, passes: Sequence[float]) -> float:
    """Rounds with nothing pending and rounds with a window pending come in the ratio 1 - a^size to a."""
    seconds = (1 - agreement**size) * max(passes[1], size * step) + agreement * max(passes[size], size * step)
    return sum(agreement**depth for depth in range(size)) / seconds


class Plan(NamedTuple):
    rate: float
    size: int
    overlapped: bool = False
    is_tree: bool = False  # then `size` is its depth


class ChainRecord:
    """How a token-by-token drafter is doing in one answer. Its costs are priors at first, and then measured."""

    def __init__(self, agreement: Tally, costs: ChainCosts) -> None:
        self.agreement, self.costs = agreement, costs
        self.steps = {False: Recent(costs.step), True: Recent(costs.step * costs.crowding)}  # by whether overlapped
        self.drag = Recent(costs.crowding)  # on the target's pass, when it is

    def plan(self, sizes: Iterable[int], schedule: str, passes: Sequence[float]) -> Plan:
        agreement, plans = self.agreement.value, []
        schedule = schedule if self.costs.can_overlap else "sequential"
        dragged = [cost * self.drag.value for cost in passes]
        for size in sizes:
            if schedule != "overlapped":
                plans.append(Plan(sequential_rate(agreement, size, self.steps[False].value, passes), size))
            if schedule != "sequential":
                plans.append(Plan(overlapped_rate(agreement, size, self.steps[True].value, dragged), size, True))
        return max(plans)

    def tree_plans(self, largest: int, passes: Sequence[float]) -> list[Plan]:
        """The plans for trees of at most `largest` nodes."""
        agreement, runner_up, step = self.agreement.value, self.costs.runner_up, self.steps[False].value
        depths = range(1, largest // 2 + 1) if runner_up else ()
        return [Plan(tree_rate(agreement, runner_up, depth, step, passes), depth, is_tree=True) for depth in depths]

    def repays_startup(self, plan: Plan, steps: int) -> bool:
        saving = steps * (1 - 1 / plan.rate)
        stake = saving if self.agreement.trials >= PROVEN_TRIALS else min(saving, steps * WAGER)
        return self.costs.startup == 0 or self.costs.startup < stake
