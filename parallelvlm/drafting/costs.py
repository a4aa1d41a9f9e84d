"""What passes cost on this machine and how often drafters are right, learnt as answers are decoded."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.runtime import ops
from parallelvlm.runtime.graphs import ROW_COUNTS, CaptureWatch
from parallelvlm.runtime.stack import TextStack

TIMED_ROWS = {"cpu": (1, 2, 4, 8, 16), "other": ROW_COUNTS}
FRESH_PASSES = 8  # a plain step this recent is a fair yardstick for another pass
# Readings that are remembered. A shared machine's speed changes within a second, but the ratios between passes last.
STEP_WINDOW, COST_WINDOW = 3, 31


class Recent:
    """The median of the last few readings: one stall of the machine changes nothing."""

    def __init__(
        self, prior: float, summary: Callable[[list[float]], float] = median, window: int = 5, prior_weight: int = 1
    ) -> None:
        self.value, self._readings, self._summary = prior, deque([prior] * prior_weight, window), summary

    def add(self, reading: float) -> None:
        self._readings.append(reading)
        self.value = self._summary(list(self._readings))


class Tally:
    """A ratio of running sums that starts at `prior`, follows recent rounds, and drifts back when left idle."""

    PRIOR_WEIGHT, MEMORY, IDLE_MEMORY = 4.0, 0.98, 0.997

    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self.trials = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._prior * self.PRIOR_WEIGHT) / (self.trials + self.PRIOR_WEIGHT)

    def add(self, hits: float, trials: float) -> None:
        memory = self.MEMORY**trials if trials else self.IDLE_MEMORY
        self._hits, self.trials = self._hits * memory + hits, self.trials * memory + trials


class RowBudget(NamedTuple):
    """One request's equal share of a pass. Costs are in plain steps of a request that runs alone."""

    requests: int
    passes: Sequence[float]  # by rows: its share of the cost, if every request has as many

    @property
    def plain(self) -> float:
        return self.passes[1]

    @property
    def draft_size(self) -> int:
        """The most that it may draft."""
        return len(self.passes) - 2


class PassCosts:
    """The time of a plain step, and the cost of a pass of more rows in such steps."""

    def __init__(self, seconds: dict[int, float]) -> None:
        rows = sorted(seconds)
        costs = np.maximum.accumulate([seconds[count] / seconds[1] for count in rows])
        # Past the last count that was timed, suppose the worst: no gain from sharing the weights.
        curve = np.interp(range(MAX_DRAFT_SIZE + 2), [*rows, 64 * rows[-1]], [*costs, 64 * costs[-1]])
        self._costs = [Recent(float(cost), window=COST_WINDOW, prior_weight=2) for cost in curve]
        self._step = Recent(seconds[1], window=STEP_WINDOW)
        self._since_plain = FRESH_PASSES
        # By number of requests: what a pass costs beyond its rows, as each has a cache of its own to read.
        self._overheads: dict[int, Recent] = defaultdict(lambda: Recent(0.0))
        self._since_batch = CaptureWatch()

    @property
    def step_seconds(self) -> float:
        return self._step.value

    def curve(self) -> list[float]:
        """A pass's cost by its rows.

        No count costs more than a larger one, so one that once read high gets another try.
        """
        costs = np.array([cost.value for cost in self._costs])
        return [float(cost) for cost in np.minimum.accumulate(costs[::-1])[::-1].clip(min=1)]

    def budget(self, requests: int) -> RowBudget:
        overhead = self._overheads[requests].value
        return RowBudget(requests, [max(cost + overhead, 1) / requests for cost in self.curve()[::requests]])

    def record_batch(self, requests: int, rows: int, seconds: float) -> None:
        if not self._since_batch.saw_capture:
            curve = self.curve()
            self._overheads[requests].add(seconds / self.step_seconds - curve[min(rows, len(curve) - 1)])
        self._since_batch = CaptureWatch()

    def record(self, rows: int, seconds: float) -> None:
        self._since_plain = 0 if rows == 1 else self._since_plain + 1
        step, cost = self.step_seconds, self._costs[rows].value
        if rows > 1:
            self._costs[rows].add(seconds / step)
        if not 0 < self._since_plain <= FRESH_PASSES:  # with no plain step to go by, passes measure one another
            self._step.add(seconds / cost)


def time_passes(stack: TextStack, counts: tuple[int, ...] = ()) -> dict[int, float]:
    """Seconds for a pass of each row count over an empty cache."""
    on_cpu = stack.device.type == "cpu"
    counts = counts or TIMED_ROWS["cpu" if on_cpu else "other"]
    measure = _by_layer if on_cpu and not stack.queues else _second_pass
    return {rows: measure(stack, rows) for rows in counts}


def _by_layer(stack: TextStack, rows: int) -> float:
    """One pass, since each adds to the time to load. Its median layer stands for all, so a stall does not count."""
    segment = stack.new_state().begin(rows)
    ends = [time.perf_counter()]
    stack.step(range(rows), [segment], lambda *_: ends.append(time.perf_counter()))
    layers, head = np.diff(ends), time.perf_counter() - ends[-1]
    return float(np.median(layers) * len(layers)) + head


def _second_pass(stack: TextStack, rows: int) -> float:
    """The first compiles the kernels and captures a graph."""
    state = stack.new_state()
    for _ in range(2):
        began = time.perf_counter()
        ops.synchronize(stack.step(range(rows), [state.begin(rows)]).device)
    return time.perf_counter() - began
