"""This CPU's peak for 8-bit products, and the share of it that the tower, the prefill and oneDNN reach."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from parallelvlm.errors import ParallelVLMError
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.kernels.cpu import CpuBackend
from parallelvlm.kernels.cpu.int8 import Int8Backend, Int8Matrix
from parallelvlm.options import QUESTION
from parallelvlm.runtime.stack import run_to_end
from parallelvlm.system.timer import Timer

CPU, PEAK = torch.device("cpu"), "the peak"
ROWS, INPUTS, OUTPUTS = 1024, 768, 3072  # the largest product of SigLIP base on one frame
PEAK_ROUNDS, PRODUCTS = 10_000_000, 10  # to make a call long enough to time
HEADER = ("in turns", "ms", "billion operations/s", "share of the peak")


def _repeated(call: Callable[[], object]) -> Callable[[], object]:
    return lambda: [call() is None for _ in range(PRODUCTS)]


def _onednn(weight: torch.Tensor) -> Callable[[], object]:
    """On inputs that are in 8 bits already, with one scale for all. It uses VNNI or AMX if the CPU has them."""
    operators: Any = torch.ops.onednn
    packed = operators.qlinear_prepack((weight * 20).to(torch.int8), [ROWS, INPUTS])
    x, scales = torch.randint(0, 128, (ROWS, INPUTS), dtype=torch.uint8), torch.ones(OUTPUTS)
    arguments = (x, 1.0, 0, packed, scales, scales.new_zeros(OUTPUTS, dtype=torch.long), None, 1.0, 0, torch.float32)
    return partial(operators.qlinear_pointwise, *arguments, "none", [], "")


def run(arguments: argparse.Namespace) -> Report:
    pool, (video, *_) = ModelPool(arguments.model, "cpu", "float32"), harness.load_videos(arguments)
    target = pool.checkpoint.load(CPU, torch.float32, precision="fast")
    if target.precision != "fast":
        raise ParallelVLMError("the 8-bit kernels are not available here, so they cannot be measured")
    backend, weight = Int8Backend(CpuBackend(target.stack.backend)), torch.randn(OUTPUTS, INPUTS)
    family, stack, layout = target.family, target.stack, target.layout(video, QUESTION, None)
    prompt, product = run_to_end(target.encode(layout, Timer())), 2 * PRODUCTS * ROWS * INPUTS * OUTPUTS
    tower = layout.frame_count * family.tower_flops(layout.visual_tokens // layout.frame_count)

    work: dict[str, tuple[Callable[[], object], float]] = {
        PEAK: (partial(backend.multiply_in_registers, PEAK_ROUNDS), backend.multiply_in_registers(PEAK_ROUNDS)),
        "a product, with its rounding": (
            _repeated(partial(Int8Matrix(backend, [weight], [None]), torch.randn(ROWS, INPUTS))),
            product,
        ),
        "the tower": (lambda: run_to_end(target.encode(layout, Timer())), tower),
        "the prefill": (
            lambda: run_to_end(stack.prefill(prompt, stack.new_state())),
            family.prefill_flops(len(prompt.ids)),
        ),
    }
    if backend.exact.instruction_set != "neon":
        work["oneDNN's product alone"] = (_repeated(_onednn(weight)), product)
    seconds = harness.median_seconds({name: call for name, (call, _) in work.items()}, CPU, arguments.repeats)
    rates = {name: operations / seconds[name] for name, (_, operations) in work.items()}
    rows = [
        [name, f"{seconds[name] * 1e3:.0f}", f"{rate / 1e9:.0f}", f"{rate / rates[PEAK]:.0%}"]
        for name, rate in rates.items()
    ]
    return Report(
        CPU, [Table.of(HEADER, rows), f"The build is {backend.build}. A multiply-add counts as two operations."]
    )
