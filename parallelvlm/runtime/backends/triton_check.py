"""Checks the Triton kernels against their references, on the card and at the shapes that they are about to serve."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus

from parallelvlm.kernels import gpu
from parallelvlm.kernels.plan import RowSpan, describe_cache, describe_pass
from parallelvlm.kernels.quantized import Kind, QuantizedWeight, pack_nibbles
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends.triton_delta import PassTrace, delta_shape, long_chain
from parallelvlm.runtime.backends.triton_mlp import ExpertKernels
from parallelvlm.runtime.quantized import QuantizedLinear, expert_weights
from parallelvlm.runtime.recurrence import Recurrence
from parallelvlm.runtime.specs import Experts, GatedDelta
from parallelvlm.runtime.stack import TextStack

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the largest value
EPSILON = 1e-6
LONGEST_CHAIN = 200
Results = Iterator[tuple[str, Tensor, Tensor]]  # each kernel's name, what it gives, and what its reference gives
Random = Callable[..., Tensor]  # normal noise of a given size, in the model's type and on its device


class ExpertsShape(NamedTuple):
    experts: int
    chosen: int
    inner_width: int
    has_shared: bool
    quantized: tuple[tuple[Kind, int], ...] = ()  # as in `Shape`


class Shape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    width: int
    head_norms: bool
    turned: int | None = None  # how much of a head RoPE turns, if not all
    is_gated: bool = False
    norm_offset: float = 0.0
    delta: gpu.DeltaLayout | None = None
    experts: ExpertsShape | None = None
    quantized: tuple[tuple[Kind, int], ...] = ()  # each format among its weights, with its group

    @classmethod
    def of(cls, stack: TextStack) -> "Shape":
        """The model's shape, with this process's share of the heads."""
        mixer = next((layer.attention for layer in stack.layers if layer.attention), None)
        if not mixer:
            raise ValueError("the model has no attention layer")
        delta = experts = None
        for layer in (layer.spec for layer in stack.layers):
            if isinstance(layer.mixer, GatedDelta):
                delta = delta_shape(layer.mixer)
            if isinstance(mlp := layer.mlp, Experts) and ExpertKernels.fits(mlp, layer.mlp_norm.module.weight):
                count, inner_width, _ = (gates := expert_weights(mlp.routed)[0]).shape
                forms = () if isinstance(gates, Tensor) else ((gates.kind, gates.group),)
                experts = ExpertsShape(count, mlp.chosen, inner_width, bool(mlp.shared), forms)
        stored = (part.stored for part in stack.spec.module.modules() if isinstance(part, QuantizedLinear))
        spec, (cos, _) = mixer.spec, stack.rotation(torch.zeros(1, 1, dtype=torch.long))
        return cls(
            *(mixer.key_heads * spec.group, mixer.key_heads, spec.head_size, stack.width, bool(spec.head_norms)),
            turned=cos.shape[1],
            is_gated=spec.is_gated,
            norm_offset=stack.layers[0].spec.mixer_norm.offset,
            delta=delta,
            experts=experts,
            quantized=tuple(sorted({(weight.kind, weight.group) for weight in stored})),
        )


def _plan(device: torch.device, *spans: RowSpan) -> Tensor:
    return ops.to_device(describe_pass(spans), device)


def _tree(rows: int) -> Tensor:
    """A mask. Every third row branches off further up, and the others go on from the row before them."""
    mask = torch.eye(rows, dtype=torch.bool)
    for row in range(1, rows):
        mask[row] |= mask[row // 2 - 1 if row % 3 == 2 else row - 1]
    return mask


def _random_levels(kind: Kind, group: int, random: Random, outputs: int, inputs: int) -> QuantizedWeight:
    scales = (1 + random(outputs, math.ceil(inputs / group)).abs()) * inputs**-0.5
    if kind == "fp8":
        levels = random(outputs, inputs).cpu().to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedWeight(kind, inputs, group, levels.to(scales.device), scales)
    top = 15 if kind == "int4" else 255
    levels, zeros = ((random(*size).sigmoid() * top).byte() for size in ((outputs, inputs), scales.shape))
    return QuantizedWeight(kind, inputs, group, pack_nibbles(levels) if top == 15 else levels, scales / top, zeros)


def _norms_and_products(shape: Shape, random: Random, rows: int) -> Results:
    hidden, update, gain = random(rows, shape.width), random(rows, shape.width), random(shape.width)
    for addend in (None, update):
        norming = (hidden, addend, gain, EPSILON, shape.norm_offset)
        yield "add_rms_norm", torch.stack(gpu.add_rms_norm(*norming)), torch.stack(ops.add_rms_norm(*norming))
    yield "swiglu", gpu.swiglu(hidden, update), ops.swiglu(hidden, update)
    scored = (hidden, update, torch.arange(0, rows, 2, device=hidden.device), random(2, shape.width).float())
    yield "uv_scores", gpu.uv_scores(*scored), ops.uv_scores(*scored)

    if gpu.on_tensor_cores(hidden.device, hidden.dtype):
        x, counts = hidden[: gpu.MAX_LINEAR_ROWS], (shape.head_size, 24, 40)
        weights = [random(count, shape.width) * shape.width**-0.5 for count in (*counts, counts[0])]
        for stacked in (
            (weights[:3], [random(count) for count in counts]),
            (weights[:1], None, random(len(x), counts[0])),
        ):
            yield "linear", gpu.linear(x, *stacked), ops.linear(x, *stacked)
        if shape.delta:  # it has four projections of its input
            yield "linear", gpu.linear(x, weights), ops.linear(x, weights)
        yield "gated_linear", gpu.gated_linear(x, weights[::3]), ops.gated_linear(x, *weights[::3])
        for kind, group in shape.quantized:
            pair = [_random_levels(kind, group, random, counts[0], shape.width) for _ in range(2)]
            values = [weight.dequantized(x.dtype) for weight in pair]
            yield f"linear in {kind}", gpu.linear(x, pair), ops.linear(x, values)
            yield f"gated_linear in {kind}", gpu.gated_linear(x, pair), ops.gated_linear(x, *values)


def _attention(shape: Shape, random: Random, rows: int, context: int) -> Results:
    size, end = shape.head_size, context + rows
    projected = random(rows, shape.heads, size * (1 + shape.is_gated))
    gates, device = projected[..., size:] if shape.is_gated else None, projected.device
    new_keys, new_values = (random(rows, shape.key_heads, size) for _ in range(2))
    angles = random(rows, (shape.turned or size) // 2).repeat(1, 2)
    norming = ((random(size), random(size)) if shape.head_norms else None, EPSILON, shape.norm_offset)
    cache = random(2, shape.key_heads, end + 3, size)
    wanted, where = cache.clone(), ops.to_device(torch.tensor([describe_cache(cache, end)]), device)
    turned = (projected[..., :size], new_keys, new_values, angles.cos(), angles.sin())
    queries = gpu.rope_and_cache(*turned, _plan(device, RowSpan(rows, context)), where, *norming)
    yield "rope_and_cache", queries, ops.rope_and_cache(*turned, context, wanted, *norming)
    yield "rope_and_cache", cache, wanted

    tree = _tree(rows)
    kept = torch.cat([torch.arange(0, context, 3), torch.arange(context, end)]).to(device)
    for name, slots, mask in (("attention", None, None), ("attention", None, tree), ("pruned attention", kept, tree)):
        plan = _plan(device, RowSpan(rows, context, 0, slots, mask))
        keys, values = cache[:, :, :end] if slots is None else cache[:, :, slots]
        ours = gpu.attention(queries, plan, where, shape.key_heads, size**-0.5, slots is not None, gates)
        theirs = ops.attention(queries.transpose(0, 1), keys, values, size**-0.5, mask).transpose(0, 1)
        yield name, ours, theirs if gates is None else theirs * gates.sigmoid()

    # Two requests in one pass. The second has a prefix, and its own buffer is as yet unwritten where its rows go.
    shared, tail = context * 2 // 3, cache[:, :, context * 2 // 3 :].clone()
    tail[:, :, context - shared :] = torch.nan
    buffers = [describe_cache(cache, end), describe_cache(tail, end - shared, wanted)]
    plan, both = (
        _plan(device, RowSpan(1, context), RowSpan(rows, context, shared)),
        ops.to_device(torch.tensor(buffers), device),
    )
    q, k, v, cos, sin = (torch.cat([part[:1], part]) for part in turned)
    together = gpu.rope_and_cache(q, k, v, cos, sin, plan, both, *norming)
    ours, (keys, values) = gpu.attention(together, plan, both, shape.key_heads, size**-0.5, False), cache[:, :, :end]
    theirs = ops.attention(queries.transpose(0, 1), keys, values, size**-0.5).transpose(0, 1)
    yield "batched attention", ours, torch.cat([theirs[:1], theirs])

    path, wanted = torch.arange(rows, device=device)[torch.arange(rows) % 3 != 1], cache.clone()
    gpu.keep_path(where, context, path, cache)
    ops.keep_path(wanted, context, path)
    yield "keep_path", cache, wanted


def _delta_reference(
    shape: gpu.DeltaLayout, projected: Sequence[Tensor], weights: Sequence[Tensor], before: Recurrence, mask: Tensor
) -> tuple[Tensor, Recurrence]:
    """The outputs, and the state after the last row's path. The rule runs in float64, where no TF32 can touch it."""
    (inputs, strengths, time_steps), (taps, rates, biases) = projected, weights
    mask, key_width = mask.to(inputs.device), shape.key_heads * shape.key_size
    convolved = silu(ops.tree_convolution(inputs, before.history, taps, mask)).double()
    pairs, values = convolved.tensor_split([2 * key_width], 1)
    pairs = normalize(pairs.unflatten(1, (2, shape.key_heads, -1)), dim=-1).permute(1, 2, 0, 3)
    queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, 1)
    values = values.unflatten(1, (shape.value_heads, -1)).transpose(0, 1)
    decays, matrix = -rates * softplus(time_steps.double() + biases), before.matrix.double()
    heads = (queries * shape.key_size**-0.5, keys, values)
    out, updates, decays = ops.gated_delta(*heads, decays.T, strengths.sigmoid().double().T, matrix, mask)

    path, last = mask[-1], decays[:, -1:, None]
    matrix = matrix * last.exp() + (keys[:, path] * (last - decays[:, path, None]).exp()).mT @ updates[:, path]
    return out.transpose(0, 1), Recurrence(matrix, torch.cat([before.history, inputs[path]])[1 - shape.taps :])


def _gated_delta(shape: gpu.DeltaLayout, random: Random, rows: int, chain_rows: int) -> Results:
    heads = shape.value_heads
    weights = (random(shape.taps, shape.channels).float(), (random(heads).float() - 3).exp(), random(heads).float())

    def state() -> Recurrence:
        return Recurrence(
            random(heads, shape.key_size, shape.value_size).float(), random(shape.taps - 1, shape.channels)
        )

    def projections(count: int) -> Sequence[Tensor]:
        return random(count, shape.channels + 2 * heads).tensor_split([-2 * heads, -heads], 1)

    # Three requests in one pass, and a padding row.
    masks = [_tree(1), _tree(rows), torch.ones(2, 2, dtype=torch.bool).tril()]
    counts, states = [len(mask) for mask in masks], [state() for _ in masks]
    projected = projections(sum(counts) + 1)
    device, dtype = projected[0].device, projected[0].dtype
    traces = [PassTrace(shape, dtype, [before], count) for before, count in zip(states, counts, strict=True)]
    plan = _plan(device, *(RowSpan(len(mask), 0, mask=mask) for mask in masks))
    table = ops.to_device(torch.tensor([trace.table[0] for trace in traces]), device)
    gpu.convolve(shape, projected, weights, plan, table, tree=True)
    out, first = gpu.gated_delta(shape, plan, table, projected[0]), 0
    for mask, before, trace in zip(masks, states, traces, strict=True):
        own = slice(first, first := first + len(mask))
        wanted, after = _delta_reference(shape, [part[own] for part in projected], weights, before, mask)
        yield "gated_delta", out[own], wanted
        for ours, theirs in zip(trace.after(mask[-1].nonzero()[:, 0].tolist())[0], after, strict=True):
            yield "replay_path", ours, theirs

    norming = (out, random(*out.shape), random(shape.value_size), EPSILON)
    yield "gated_norm", gpu.gated_norm(*norming), ops.gated_norm(*norming)

    projected, causal = projections(chain_rows), torch.ones(chain_rows, chain_rows, dtype=torch.bool).tril()
    out, end = long_chain(shape, projected, weights, states[0])
    wanted, after = _delta_reference(shape, projected, weights, states[0], causal)
    for ours, theirs in zip((out, *end), (wanted, *after), strict=True):
        yield "gated_delta_chain", ours, theirs


def _experts(shape: ExpertsShape, width: int, random: Random, rows: int) -> Results:
    """The products are checked on only a few experts, which the rows then have to share."""
    x = random(rows, width)
    ranks = random(rows, shape.experts).argsort(1).argsort(1)
    scores = ((ranks - shape.experts) / 8).to(x.dtype)  # the best are exact in any type, so they have no ties
    (choices, weights), (their_choices, their_weights) = (side.route(scores, shape.chosen) for side in (gpu, ops))
    yield "route", (choices == their_choices) * weights, their_weights

    count = min(shape.experts, shape.chosen + 1)
    choices = random(rows, count).argsort(1)[:, : shape.chosen].int().contiguous()
    gate_up = random(count, 2 * shape.inner_width, width).mul_(width**-0.5)
    down = random(count, width, shape.inner_width).mul_(shape.inner_width**-0.5)
    outputs = ops.experts(x, choices, gate_up, down)
    yield "experts", gpu.experts(x, choices, [*gate_up.chunk(2, 1), down]), outputs
    for kind, group in shape.quantized if gpu.on_tensor_cores(x.device, x.dtype) else ():
        sizes = [(shape.inner_width, width)] * 2 + [(width, shape.inner_width)]
        matrices = [[_random_levels(kind, group, random, *size) for _ in range(count)] for size in sizes]
        gates, ups, downs = (torch.stack([each.dequantized(x.dtype) for each in own]) for own in matrices)
        ours = gpu.experts(x, choices, list(map(QuantizedWeight.stack, matrices)))
        yield f"experts in {kind}", ours, ops.experts(x, choices, torch.cat([gates, ups], 1), downs)

    shared = (random(rows, width), random(rows, shape.experts + 1)[:, -1:]) if shape.has_shared else None
    ours = gpu.mix_experts(outputs, choices, their_weights, x, shared)
    yield "mix_experts", ours, ops.mix_experts(outputs, their_weights, x, shared)


def results(shape: Shape, device: torch.device, dtype: torch.dtype, rows: int, context: int) -> Results:
    """On random inputs."""
    chance = torch.Generator(device).manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=chance, device=device).to(dtype)

    yield from _norms_and_products(shape, random, rows)
    yield from _attention(shape, random, rows, context)
    if shape.delta:
        yield from _gated_delta(shape.delta, random, rows, min(1 + context // 8, LONGEST_CHAIN))
    if shape.experts:
        yield from _experts(shape.experts, shape.width, random, rows)


def errors(shape: Shape, device: torch.device, dtype: torch.dtype, rows: int, context: int) -> dict[str, float]:
    """Each kernel's largest error, as a share of the largest value. Raises ArithmeticError if one is too large."""
    found: dict[str, float] = {}
    with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
        for name, ours, theirs in results(shape, device, dtype, rows, context):
            error = float((ours.float() - theirs.float()).abs().max() / theirs.float().abs().max())
            if not error <= TOLERANCE[dtype]:
                raise ArithmeticError(f"{name} is off by {error:.2g} of its largest value")
            found[name] = max(error, found.get(name, 0))
    return found


@functools.cache
def check(shape: Shape, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """On a card, the context is long enough that each split takes several chunks. The interpreter has no races."""
    return errors(shape, device, dtype, *((11, 9000) if device.type == "cuda" else (3, 70)))
