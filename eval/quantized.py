"""What the `quantized` drafter's 4-bit copy costs on a CPU, at the sizes of real models, on random weights.

python -m parallelvlm.eval.quantized FOLDER [--models llava-onevision-0.5b,qwen2.5-vl-3b]
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch

from parallelvlm.console.terminal import note
from parallelvlm.drafting.quantized import RUNNER_UP, QuantizedDrafter
from parallelvlm.drafting.rates import tree_rate
from parallelvlm.eval import machine
from parallelvlm.eval.real_sizes import CPU, save_checkpoint
from parallelvlm.eval.shapes import MODELS
from parallelvlm.eval.tables import machine_line, table
from parallelvlm.models.loading import Checkpoint
from parallelvlm.runtime.prompt import text_positions
from parallelvlm.runtime.stack import TextStack

REPEATS, DEPTHS = 9, range(1, 5)


def measure(folder: Path, context: int) -> list[str]:
    target = Checkpoint.open(folder).load(CPU, torch.float32)
    began = time.perf_counter()
    target.int4.advance()
    making, stack, copy = time.perf_counter() - began, target.stack, target.int4.stack
    assert copy
    cache = stack.new_cache(context + 2 * DEPTHS.stop)
    for layer in cache.layers:
        layer.normal_()

    def seconds(own: TextStack, rows: int) -> float:
        cache.length, began = context, time.perf_counter()
        own.step(range(rows), text_positions(context, rows), [cache.segment(rows)])
        return time.perf_counter() - began

    passes = [(copy, 1), (stack, 1), *((stack, 2 * depth + 1) for depth in DEPTHS)]
    rounds = [[seconds(*each) for each in passes] for _ in range(REPEATS)]  # they take turns
    step, plain, *trees = map(median, zip(*rounds, strict=True))
    costs = [1.0, 1.0, *(tree / plain for tree in trees for _ in range(2))]  # by rows
    projected = max(tree_rate(QuantizedDrafter.agreement, RUNNER_UP, depth, step / plain, costs) for depth in DEPTHS)
    ratios = (step / plain, copy.nbytes / stack.nbytes, projected)
    return [f"{making:.1f}", f"{plain * 1e3:.0f}", f"{step * 1e3:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are written, and found again: 10 GB")
    parser.add_argument("--models", default="llava-onevision-0.5b,qwen2.5-vl-3b", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--context", type=int, default=1024, help="rows in the KV cache")
    arguments, rows = parser.parse_args(), []
    if unknown := set(arguments.models.split(",")) - MODELS.keys():
        parser.error(f"no shape is known for {unknown.pop()}")
    for name in arguments.models.split(","):
        note(name)
        save_checkpoint(name, arguments.folder / name)
        rows.append([name, *measure(arguments.folder / name, arguments.context)])
    print(table(["model", "made in, s", "plain step, ms", "its step, ms", "step", "memory", "projected decode"], rows))
    print(f"\nThe projection assumes an agreement of {QuantizedDrafter.agreement}, since random weights have none.")
    print(machine_line(machine.describe(CPU)))


if __name__ == "__main__":
    main()
