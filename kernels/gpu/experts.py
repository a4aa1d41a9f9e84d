"""Experts for up to 64 rows, with no wait for the host. Only the experts that some row chose are read.

A choice is a row's pick of one expert. An expert's choices are taken 16 at a time by the programs of the first among
them, and the programs of the others do nothing. So nothing is sorted, and a row gets the same bits in any company.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallelvlm.kernels.gpu.launch import dependent_launch, on_tensor_cores, wait_for_inputs
from parallelvlm.kernels.gpu.linear import (
    GATED_TILE,
    QUANTIZED_TILE,
    TILE,
    Tile,
    Weights,
    load_inputs,
    load_weights,
    operands,
)
from parallelvlm.kernels.gpu.memory import FIRST, MAX_ROWS, ROWS

GROUP = tl.constexpr(16)  # one tile of the tensor cores
LOWEST = tl.constexpr(-1e38)
PLAIN_TILE = Tile(32, 16, 2)  # without tensor cores
MIXED_COLUMNS = 512


@triton.jit
def _route(
    scores: tl.tensor,  # [rows, EXPERTS]
    last_plan: tl.tensor,
    choices: tl.tensor,  # [rows, CHOSEN], like the next
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    row, expert, rank = tl.program_id(0), tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOSEN_BLOCK)
    left = tl.load(scores + row * STRIDE + expert, expert < EXPERTS, 0.0).to(tl.float32)
    left = tl.where(left > LOWEST, left, LOWEST)  # so a row of NaN still chooses experts that exist, each once
    left = tl.where(expert < EXPERTS, left, float("-inf"))
    chosen, best = tl.zeros([CHOSEN_BLOCK], tl.int32), tl.full([CHOSEN_BLOCK], float("-inf"), tl.float32)
    for turn in tl.static_range(CHOSEN):
        score, index = tl.max(left, 0, return_indices=True)
        chosen, best = tl.where(rank == turn, index, chosen), tl.where(rank == turn, score, best)
        left = tl.where(expert == index, float("-inf"), left)
    if last_plan is not None:
        chosen = tl.where(row < tl.load(last_plan + FIRST) + tl.load(last_plan + ROWS), chosen, -1)
    shares = tl.exp(best - tl.max(best))
    tl.store(choices + row * CHOSEN + rank, chosen, rank < CHOSEN)
    tl.store(weights + row * CHOSEN + rank, shares / tl.sum(shares), rank < CHOSEN)


@triton.jit(do_not_specialize=["rows"])
def _expert_linear(
    x: tl.tensor,  # [rows, INPUTS] if GATED, and else [rows, CHOSEN, INPUTS]
    weights: tl.tensor,  # a tuple of one, or if GATED of two: [experts, OUTPUTS, INPUTS], as `load_weights` takes it
    choices: tl.tensor,
    out: tl.tensor,  # [rows, CHOSEN, OUTPUTS]
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,  # in outputs
    GATED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    own_row, expert = tl.program_id(1) // CHOSEN, tl.load(choices + tl.program_id(1))
    row, rank = tl.arange(0, MAX_ROWS), tl.arange(0, CHOSEN_BLOCK)[None, :]
    every = row[:, None] * CHOSEN + rank
    is_same = tl.load(choices + every, (row[:, None] < rows) & (rank < CHOSEN), -1) == expert
    same = tl.max(tl.where(is_same, every, -1), 1)  # each row's choice of this expert, if it has one
    has_same = (same >= 0).to(tl.int32)
    earlier = tl.sum(tl.where(row < own_row, has_same, 0))
    if (expert >= 0) & (earlier % GROUP == 0):
        place = tl.cumsum(has_same, 0) - has_same - earlier
        choice = tl.max(tl.where(place[None, :] == tl.arange(0, GROUP)[:, None], same[None, :], -1), 1)[:, None]
        source = x + (choice // CHOSEN if GATED else choice) * INPUTS
        output = tl.program_id(0) * TILE + tl.arange(0, TILE)
        own = expert.to(tl.int64) * EXPERT_STRIDE + output[:, None]
        real = output[:, None] < OUTPUTS
        sums, ups = tl.zeros([GROUP, TILE], tl.float32), tl.zeros([GROUP, TILE], tl.float32)
        for start in range(0, INPUTS, STEP):
            inputs = load_inputs(source, choice >= 0, start, INPUTS, STEP)
            values = load_weights(weights[0], own, real, start, INPUTS, STEP, KIND, SCALE_GROUP)
            sums = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), sums, "ieee")
            if GATED:
                values = load_weights(weights[1], own, real, start, INPUTS, STEP, KIND, SCALE_GROUP)
                ups = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), ups, "ieee")
        result = sums.to(out.dtype.element_ty)
        if GATED:
            gates = result.to(tl.float32)
            result = (gates * tl.sigmoid(gates)).to(result.dtype) * ups.to(result.dtype)
        tl.store(out + choice * OUTPUTS + output[None, :], result, (choice >= 0) & (output[None, :] < OUTPUTS))


@triton.jit
def _mix_experts(
    outputs: tl.tensor,  # [rows, CHOSEN, WIDTH]
    choices: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    shared: tl.tensor,
    shared_scores: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = row * WIDTH + column, column < WIDTH
    was_routed = real & (tl.load(choices + row * CHOSEN) >= 0)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = row * CHOSEN + rank
        total += tl.load(outputs + choice * WIDTH + column, was_routed, 0.0) * tl.load(weights + choice)
    mixed = total.to(out.dtype.element_ty)
    if shared is not None:
        score = tl.load(shared_scores + row * SCORE_STRIDE).to(tl.float32)
        mixed += tl.sigmoid(score).to(mixed.dtype) * tl.load(shared + at, real)
    tl.store(out + at, tl.load(residual + at, real) + mixed, real)


def route(scores: Tensor, chosen: int, plans: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's best experts, and their weights, [rows, chosen] each. A row that `plans` has as padding gets -1."""
    (rows, count), scores = scores.shape, scores if scores.stride(1) == 1 else scores.contiguous()
    choices, weights = scores.new_empty(rows, chosen, dtype=torch.int32), scores.new_empty(rows, chosen)
    _route[(rows,)](
        *(scores, None if plans is None else plans[-1], choices, weights),
        *(count, chosen, triton.next_power_of_2(count), triton.next_power_of_2(chosen), scores.stride(0)),
        num_warps=1,
        **dependent_launch(scores.device),
    )
    return choices, weights


def _product(x: Tensor, weights: Weights, choices: Tensor) -> Tensor:
    (rows, chosen), (_, outputs, inputs), gated = choices.shape, weights[0].shape, len(weights) == 2
    stride = weights[0].stride(0) // inputs if isinstance(weights[0], Tensor) else outputs
    x, tensors, form = operands(x, weights)
    tile = QUANTIZED_TILE if form[0] else GATED_TILE if gated else TILE
    tile = tile if on_tensor_cores(x.device, x.dtype) else PLAIN_TILE
    out = x.new_empty(rows, chosen, outputs)
    _expert_linear[triton.cdiv(outputs, tile.outputs), rows * chosen](
        *(x, tensors, choices, out, rows),
        *(chosen, triton.next_power_of_2(chosen), outputs, inputs, stride, gated, tile.outputs, tile.inputs, *form),
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )
    return out


def experts(x: Tensor, choices: Tensor, weights: Weights) -> Tensor:
    """[rows, chosen, width], for at most MAX_ROWS rows. `weights` are the gates, the up and the down projections."""
    return _product(_product(x, weights[:2], choices), weights[2:], choices)


def mix_experts(
    outputs: Tensor, choices: Tensor, weights: Tensor, residual: Tensor, shared: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """The residual plus the weighted `outputs`. `shared` has a shared expert's output and its scores [rows, 1]."""
    (rows, chosen, width), out = outputs.shape, residual.new_empty(residual.shape)
    _mix_experts[rows, triton.cdiv(width, MIXED_COLUMNS)](
        *(outputs, choices, weights, residual.contiguous()),
        *((shared[0].contiguous(), shared[1]) if shared else (None, None)),
        *(out, chosen, width, shared[1].stride(0) if shared else 0, MIXED_COLUMNS),
        **dependent_launch(out.device),
    )
    return out
