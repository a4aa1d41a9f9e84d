"""One decode step on a CPU, beside a read of memory, a tree, a draft step and the peers' steps.

A shared machine's bandwidth drifts by more than these differ, so they take turns in one process.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import torch

from parallelvlm.drafting import Draft
from parallelvlm.drafting.eagle.model import EagleModel
from parallelvlm.drafting.eagle.mtp import load_mtp
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness
from parallelvlm.models.loading import Checkpoint
from parallelvlm.options import WeightOptions
from parallelvlm.runtime.stack import TextStack
from parallelvlm.runtime.state import SequenceState

CPU, REPEATS, TOKEN = torch.device("cpu"), 16, 99
TREE, PATH = Draft(list(range(100, 107)), [0, 0, 1, 1, 2, 3, 3]), [0, 1, 3, 7]  # what is verified, and then committed
PLAIN, FLOOR = "a plain step", "the memory floor"
Step = Callable[[], object]


def _own_steps(stack: TextStack, context: int) -> dict[str, Step]:
    state = stack.new_state()
    stack.extend(torch.arange(context) % stack.vocabulary, state)
    return passes(stack, state)


def passes(stack: TextStack, state: SequenceState) -> dict[str, Step]:
    def verify(draft: Draft, path: list[int]) -> None:
        ids = (torch.tensor([TOKEN, *draft.tokens]) + 8 * state.length) % stack.vocabulary  # new ones, for new experts
        stack.step(ids, [state.begin(len(ids), draft.mask())])
        state.commit(path)

    return {PLAIN: partial(verify, Draft(), [0]), "a tree of 8 rows": partial(verify, TREE, PATH)}


def _draft_step(model: EagleModel, width: int, context: int) -> Step:
    """A draft step with the whole context, as if nothing were pruned."""
    state, rows = model.stack.new_state(), torch.randn(context, width)
    model.remember(state, rows, rows, None)
    return partial(model.step, state, [TOKEN], rows[:1], model.head.after([TOKEN]))


def _stock_step(checkpoint: Checkpoint, dtype: torch.dtype, context: int) -> Step:
    model = torch.no_grad()(checkpoint.load_stock(dtype).forward)
    cache = model(input_ids=torch.full((1, context), TOKEN), use_cache=True, logits_to_keep=1).past_key_values
    return partial(model, input_ids=torch.tensor([[TOKEN]]), past_key_values=cache, use_cache=True)


def _llama_cpp_step(path: Path, flash_attention: bool, context: int, cleanup: ExitStack) -> Step:
    from parallelvlm.eval.benchmarks.llamacpp import Context

    model, positions = Context(path, context + REPEATS + 1, 1, flash_attention, cleanup), count(context)
    model.write_text(context)
    return lambda: model.decode([(TOKEN, next(positions), 0)], 1)


def measure(
    folder: Path,
    context: int,
    stock: Mapping[str, torch.dtype],
    rounded: Sequence[str],
    llama_cpp: Mapping[str, tuple[Path, bool]],
) -> list[list[str]]:
    """Each pass's name, its milliseconds and its cost in plain steps, after text of the video's length."""
    checkpoint, bandwidth = Checkpoint.open(folder), machine.Bandwidth(CPU)
    target = checkpoint.load(CPU, torch.float32)
    stack = target.stack
    calls: dict[str, Step] = {FLOOR: bandwidth.read, **_own_steps(stack, context)}
    if target.family.has_mtp and (mtp := load_mtp(checkpoint, target, required=True)):
        calls["an MTP draft step"] = _draft_step(mtp, stack.width, context)
    del target  # with its tower, to make room for the others
    for weights in rounded:
        other = replace(checkpoint, weights=WeightOptions(weights=weights)).load(CPU, torch.float32).stack
        calls |= {f"{name}, {weights}": step for name, step in _own_steps(other, context).items()}
    calls |= {name: _stock_step(checkpoint, dtype, context) for name, dtype in stock.items()}
    with ExitStack() as cleanup:
        calls |= {name: _llama_cpp_step(*each, context, cleanup) for name, each in llama_cpp.items()}
        seconds = harness.median_seconds(calls, CPU, REPEATS)
    seconds[FLOOR] *= (stack.step_bytes + context * stack.row_bytes) / bandwidth.nbytes
    return [[name, f"{each * 1e3:.1f}", f"{each / seconds[PLAIN]:.2f}"] for name, each in seconds.items()]
