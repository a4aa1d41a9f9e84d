"""Products of a few rows with a layer's weights, which are read once, where the model keeps them.

One launch serves the three projections of attention, or the gate and up projections with their
SwiGLU, or a projection with its residual add. A program owns a few outputs and sums each in input
order, so a row gets the same bits alone as among others. It rounds where transformers does.
Quantised weights are dequantised a tile at a time, between their load and their product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from parallelvlm.kernels.gpu.launch import dependent_launch, wait_for_inputs
from parallelvlm.kernels.quantized import QuantizedWeight

Weights = Sequence[Tensor] | Sequence[QuantizedWeight]  # the latter all alike
MAX_LINEAR_ROWS = 16  # one tile of the tensor cores
ROWS = tl.constexpr(MAX_LINEAR_ROWS)


class Tile(NamedTuple):
    outputs: int
    inputs: int
    stages: int  # how many tiles of weights are on their way from memory


TILE, GATED_TILE = Tile(32, 256, 4), Tile(32, 128, 4)
QUANTIZED_TILE = Tile(32, 128, 4)  # its weights pass through registers


@triton.jit
def load_inputs(
    source: tl.tensor, real: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """`STEP` inputs from `first` on, of the rows that `source` [rows, 1] points to."""
    inputs = first + tl.arange(0, STEP)[None, :]
    return tl.load(source + inputs, real if INPUTS % STEP == 0 else real & (inputs < INPUTS), 0.0)


@triton.jit
def load_weights(
    weight: tl.tensor,  # a tuple: its values, or else its levels, its scales and any zeros
    output: tl.tensor,  # [TILE, 1]
    real: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """[TILE, STEP]. Quantised ones come in float32."""
    if KIND == "int4":
        BYTES: tl.constexpr = (INPUTS + 1) // 2
        pairs = load_inputs(weight[0] + output * BYTES, real, first // 2, BYTES, STEP // 2)
        values = tl.interleave(pairs & 15, pairs >> 4)
    else:
        values = load_inputs(weight[0] + output * INPUTS, real, first, INPUTS, STEP)
    if KIND == "fp8":  # through float16's bits, since cards before Ada have no E4M3
        bits = values.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    if KIND is not None:
        RUN: tl.constexpr = STEP if GROUP >= INPUTS else min(STEP, GROUP & -GROUP)  # inputs that surely share a scale
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        group = (first + tl.arange(0, STEP // RUN)[None, :] * RUN) // GROUP
        at, is_there = output * GROUPS + group, real & (group < GROUPS)
        runs = tl.reshape(values.to(tl.float32), [output.shape[0], STEP // RUN, RUN])
        if KIND != "fp8":
            runs -= tl.load(weight[2] + at, is_there, 0).to(tl.float32)[:, :, None]
        values = tl.reshape(
            runs * tl.load(weight[1] + at, is_there, 0).to(tl.float32)[:, :, None], [output.shape[0], STEP]
        )
    return values


@triton.jit
def _linear(
    x: tl.tensor,  # [rows, INPUTS]
    weights: tl.tensor,  # a tuple of [outputs, INPUTS], each as `load_weights` takes it
    biases: tl.tensor,  # a tuple as long, or None
    residual: tl.tensor,
    out: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,  # of each weight
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    first, column, count, weight = tl.program_id(0) * TILE, 0, OUTPUTS[0], weights[0]
    bias = None if biases is None else biases[0]
    for index in tl.static_range(1, len(OUTPUTS)):  # finds the weight that this program's outputs belong to
        if first >= count:
            first, column = first - tl.cdiv(count, TILE) * TILE, column + count
            count, weight = OUTPUTS[index], weights[index]
            if biases is not None:
                bias = biases[index]

    row, output = tl.arange(0, ROWS)[:, None], first + tl.arange(0, TILE)
    sums, own = tl.zeros([ROWS, TILE], tl.float32), output[:, None].to(tl.int64)
    for start in range(0, INPUTS, STEP):
        inputs = load_inputs(x + row * INPUTS, row < rows, start, INPUTS, STEP)
        values = load_weights(weight, own, own < count, start, INPUTS, STEP, KIND, GROUP)
        sums = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), sums)
    if biases is not None:
        sums += tl.load(bias + output, output < count)[None, :]
    at, real = row * WIDTH + column + output[None, :], (row < rows) & (output[None, :] < count)
    result = sums.to(out.dtype.element_ty)
    if residual is not None:
        result += tl.load(residual + at, real)
    tl.store(out + at, result, real)


@triton.jit
def _gated_linear(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    row, output = tl.arange(0, ROWS)[:, None], tl.program_id(0) * TILE + tl.arange(0, TILE)
    own, real = output[:, None].to(tl.int64), output[:, None] < OUTPUTS
    gates, ups = tl.zeros([ROWS, TILE], tl.float32), tl.zeros([ROWS, TILE], tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = load_inputs(x + row * INPUTS, row < rows, start, INPUTS, STEP)
        values = load_weights(gate, own, real, start, INPUTS, STEP, KIND, GROUP)
        gates = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), gates)
        values = load_weights(up, own, real, start, INPUTS, STEP, KIND, GROUP)
        ups = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), ups)
    dtype = out.dtype.element_ty
    gates = gates.to(dtype).to(tl.float32)
    result = (gates * tl.sigmoid(gates)).to(dtype) * ups.to(dtype)
    tl.store(out + row * OUTPUTS + output[None, :], result, (row < rows) & (output[None, :] < OUTPUTS))


def operands(x: Tensor, weights: Weights) -> tuple[Tensor, tuple[tuple[Tensor, ...], ...], tuple[Any, int]]:
    """The inputs in the order of the weights' columns, each weight's tensors, and the kernels' KIND and GROUP."""
    if isinstance(first := weights[0], Tensor):
        return x.contiguous(), tuple((weight,) for weight in weights), (None, 0)  # type: ignore[misc]
    tensors = tuple(tuple(part for name, part in each.tensors.items() if name != "order") for each in weights)  # type: ignore[union-attr]
    return x.contiguous() if first.order is None else x[:, first.order], tensors, (first.kind, first.group)


def linear(
    x: Tensor, weights: Weights, biases: Sequence[Tensor] | None = None, residual: Tensor | None = None
) -> Tensor:
    """The products of `x` [at most MAX_LINEAR_ROWS, inputs] with each of the contiguous `weights`, side by side."""
    (rows, inputs), outputs = x.shape, tuple(map(len, weights))
    x, tensors, form = operands(x, weights)
    out, tile = x.new_empty(rows, sum(outputs)), QUANTIZED_TILE if form[0] else TILE
    _linear[(sum(triton.cdiv(count, tile.outputs) for count in outputs),)](
        *(x, tensors, biases and tuple(biases), residual, out, rows),
        *(outputs, sum(outputs), inputs, tile.outputs, tile.inputs, *form),
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )
    return out


def gated_linear(x: Tensor, weights: Weights) -> Tensor:
    """The SwiGLU of the products with two weights, a gate and an up projection."""
    (rows, inputs), outputs, tile = x.shape, len(weights[0]), GATED_TILE
    x, tensors, form = operands(x, weights)
    out = x.new_empty(rows, outputs)
    _gated_linear[(triton.cdiv(outputs, tile.outputs),)](
        *(x, *tensors, out, rows, outputs, inputs, tile.outputs, tile.inputs, *form),
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )
    return out
