"""The PyTorch reference for each kernel, and crossings between the host and a device."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import ContextDecorator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention, silu

MASKED_ROWS = 256  # rows that share one explicit mask, which keeps memory linear in the prompt


class _WithoutCudnnAttention(ContextDecorator):
    """On Hopper PyTorch prefers cuDNN's attention, which plans anew for each length.

    The switch is the whole process's, so the last thread to leave puts it back. `sdpa_kernel` would not.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._was_enabled = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


without_cudnn_attention = _WithoutCudnnAttention()


def synchronize(device: torch.device) -> None:
    """Waits for this thread's queued work, so that a clock reading means something."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_device(values: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    """On CUDA, without waiting for the work that is queued."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def joined(parts: Sequence[Tensor]) -> Tensor:
    """End to end, and on the device if any part is there already."""
    device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    return torch.cat([to_device(part, device) for part in parts]) if len(parts) > 1 else parts[0]


def to_host(*tensors: Tensor) -> list[Tensor]:
    """It waits once for each device that they are on."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors}:
        synchronize(device)
    return copies


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out a pool's streams in turn, so this passes over the one that has to stay idle."""
    stream = torch.cuda.Stream(device)
    return torch.cuda.Stream(device) if stream == _idle_stream(device) else stream


class AsyncHostCopy:
    """Tensors of one device, sent to the host behind the work that is queued. Sending waits for nothing."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._events, device = list(tensors), list[torch.cuda.Event](), tensors[0].device
        self._sent = time.perf_counter()
        if device.type == "cuda":
            self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            streams = (_idle_stream(device), torch.cuda.current_stream(device))  # mark now, and the arrival
            self._events = [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]

    def open(self) -> list[Tensor]:
        """It waits only if nothing that was queued later has been waited for."""
        for event in self._events:
            event.synchronize()
        return [tensor.cpu() for tensor in self._tensors]

    def lag(self, since: float | None = None) -> float:
        """The seconds from sending it, or from a later reading of `perf_counter`, until it arrived."""
        self.open()
        arrival = self._sent + (self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else 0.0)
        return max(0.0, arrival - (since or self._sent))


def rms_norm(x: Tensor, gain: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """With an `offset` to add to its gain, as in Qwen3.5, it rounds only at the end."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normed * (offset + gain.float())).to(x.dtype) if offset else gain * normed.to(x.dtype)


def gated_norm(heads: Tensor, gates: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return (rms_norm(heads, gain, epsilon) * silu(gates.float())).to(heads.dtype)


def add_rms_norm(
    hidden: Tensor, update: Tensor | None, gain: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    summed = hidden if update is None else hidden + update
    return summed, rms_norm(summed, gain, epsilon, offset)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] | None = None, residual: Tensor | None = None
) -> Tensor:
    out = torch.nn.functional.linear(x, torch.cat([*weights]), torch.cat([*biases]) if biases else None)
    return out if residual is None else residual + out


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return swiglu(linear(x, [gate]), linear(x, [up]))


def route(scores: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """Each row's best experts, and their weights, [rows, chosen] each."""
    best, choices = scores.float().topk(chosen)
    return choices, best.softmax(1).to(scores.dtype)


def experts(x: Tensor, choices: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """[rows, chosen, width]: each row through each of its experts."""
    out = x.new_zeros(*choices.shape, x.shape[1])
    for expert in choices.unique().tolist():
        own = linear(gated_linear(x, *gate_up[expert].chunk(2)), [down[expert]])
        out = own[:, None].where(choices[..., None] == expert, out)
    return out


def mix_experts(
    outputs: Tensor, weights: Tensor, residual: Tensor, shared: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """`shared` has a shared expert's output and its scores [rows, 1]."""
    mixed = (outputs * weights[..., None]).sum(1)
    return residual + (mixed + shared[1].sigmoid() * shared[0] if shared else mixed)


def keep_path(cache: Tensor, start: int, rows: Tensor) -> None:
    """In one layer's cache, moves slot `start + rows[i]` to `start + i`."""
    cache[:, :, start : start + len(rows)] = cache.index_select(2, start + rows)


def uv_scores(before: Tensor, after: Tensor, visual: Tensor, directions: Tensor) -> Tensor:
    """How much better the `visual` rows line up with the second direction after, than with the first before."""
    early, late = (normalize(states[visual].float(), dim=-1) for states in (before, after))
    return late @ directions[1] - early @ directions[0]


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads [heads, rows, size]; cos and sin [rows, size], or narrower if only the start of a head turns."""
    turning, still = heads.tensor_split([cos.shape[-1]], -1)
    low, high = turning.chunk(2, -1)
    turned = turning * cos + torch.cat([-high, low], -1) * sin
    return torch.cat([turned, still], -1) if still.numel() else turned


def rope_and_cache(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor,
    sin: Tensor,
    start: int,
    cache: Tensor,
    gains: tuple[Tensor, Tensor] | None = None,
    epsilon: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """Heads are [rows, heads, size]. Writes the keys and values from slot `start` on, and returns the queries."""
    if gains:
        queries, keys = rms_norm(queries, gains[0], epsilon, offset), rms_norm(keys, gains[1], epsilon, offset)
    cos, sin = cos[:, None], sin[:, None]
    cache[:, :, start : start + len(keys)] = torch.stack([rope(keys, cos, sin), values]).transpose(1, 2)
    return rope(queries, cos, sin)


def _chunk_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attention for a later chunk of a prefill. CUDA's fused kernels take this mask by name, so it is never built."""
    from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

    grouped = queries.unflatten(0, (len(keys), -1))  # a batch of key heads, each of which is repeated with no copy
    keys, values = (tensor[:, None].expand(-1, grouped.shape[1], -1, -1) for tensor in (keys, values))
    causal = causal_lower_right(grouped.shape[2], keys.shape[2])
    return scaled_dot_product_attention(grouped, keys, values, causal, scale=scale).flatten(0, 1)


def _attention_to_all(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Unmasked attention, with the log of each row's total weight. PyTorch's public function does not give that."""
    batch = (queries[None], keys[None], values[None])
    if queries.is_cpu:
        mixed, totals = torch._scaled_dot_product_flash_attention_for_cpu(*batch, scale=scale)
    elif queries.is_cuda and queries.dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(False):
        mixed, totals, *_ = torch._scaled_dot_product_flash_attention(*batch, scale=scale)
    else:
        scores = (queries * scale @ keys.mT).float()
        return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
    return mixed[0], totals[0]


def _attention_in_place(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None, prefix: Tensor
) -> Tensor:
    """The prefix is attended to by itself, and then stands in the softmax of the other keys as one more."""
    heads, rows, size = queries.shape
    folded = queries.reshape(len(keys), -1, size)
    from_prefix, totals = _attention_to_all(folded, prefix[0], prefix[1], scale)
    seen = _seen(range(rows), keys.shape[1] - rows, keys, mask).repeat(heads // len(keys), 1)
    wide = totals.dtype
    scores = (folded.to(wide) @ keys.to(wide).mT * scale).masked_fill(~seen, -math.inf)
    weights = torch.cat([totals[..., None], scores], -1).softmax(-1)
    mixed = weights[..., :1] * from_prefix + weights[..., 1:] @ values.to(wide)
    return mixed.to(queries.dtype).reshape(heads, rows, size)


def _seen(rows: range, context: int, keys: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, keys]: which keys these rows of a pass see, whose own follow the `context`."""
    seen = keys.new_ones(len(rows), keys.shape[1], dtype=torch.bool).tril(context + rows.start)
    if mask is not None:
        seen[:, context:] &= mask[rows.start : rows.stop].to(seen.device)
    return seen


@without_cudnn_attention
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    mask: Tensor | None = None,
    prefix: Tensor | None = None,
) -> Tensor:
    """Causal attention of queries [heads, rows, size] to keys [key heads, keys, size] that end with their own.

    `mask` [rows, rows] says instead which of their own each row sees. `prefix` [2, key heads, keys, size] has the keys
    and values that come before all these. It is copied only for a long text, whose attention costs far more than that.
    """
    if prefix is not None and queries.shape[1] <= MASKED_ROWS:
        return _attention_in_place(queries, keys, values, scale, mask, prefix)
    if prefix is not None:
        keys, values = torch.cat([prefix[0], keys], 1), torch.cat([prefix[1], values], 1)
    (heads, rows, size), (key_heads, count, _) = queries.shape, keys.shape
    group = heads // key_heads
    if mask is None and rows == count:
        keys, values = (tensor.repeat_interleave(group, 0)[None] for tensor in (keys, values))
        return scaled_dot_product_attention(queries[None], keys, values, is_causal=True, scale=scale)[0]
    if mask is None and rows > MASKED_ROWS and queries.is_cuda:
        return _chunk_attention(queries, keys, values, scale)

    out = []
    for first in range(0, rows, MASKED_ROWS):
        part = queries[:, first : first + MASKED_ROWS]
        seen = None
        if mask is not None or rows > 1:
            seen = _seen(range(first, first + part.shape[1]), count - rows, keys, mask).repeat(group, 1)
        # The heads of a group become rows of one head, so that the cache is read once and never copied.
        folded = part.reshape(1, key_heads, -1, size)
        mixed = scaled_dot_product_attention(folded, keys[None], values[None], seen, scale=scale)
        out.append(mixed.reshape(heads, -1, size))
    return torch.cat(out, 1)


def tree_convolution(inputs: Tensor, history: Tensor, taps: Tensor, mask: Tensor) -> Tensor:
    """A causal depthwise convolution of `inputs` [rows, channels] along each row's path in `mask` [rows, rows].

    `taps` [taps, channels] are in float32, the oldest first, and `history` has the inputs before the root.
    """
    known = torch.cat([history, inputs]).float()
    places = torch.arange(len(known), device=known.device)
    at = places[len(history) :]
    parents = torch.cat([places[: len(history)] - 1, at.where(mask.tril(-1), len(history) - 1).amax(1)])
    total = torch.zeros_like(known[len(history) :])
    for tap in taps.flip(0):
        total, at = total.addcmul(known[at], tap), parents[at]
    return total.to(inputs.dtype)


def gated_delta(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, matrix: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gated delta rule along each row's path in `mask` [rows, rows], from `matrix` [heads, key size, value size].

    A row decays the matrix, and then adds `key x update`, where `update = strength * (value - key @ matrix)`. Each
    update is linear in those of its ancestors, so one triangular solve gives them all, for a tree as for a chain.
    Heads are [heads, rows, size], and `decays`, which are logs, and `strengths` are [heads, rows].
    It returns the outputs, the updates, and the log of the decay along each row's path.
    """
    decays = decays[:, None].where(mask, 0).sum(2)
    since_start = decays.exp()[..., None]
    since_ancestor = (decays[:, :, None] - decays[:, None]).where(mask, -math.inf).exp()
    strengths = strengths[..., None]
    updates = torch.linalg.solve_triangular(
        strengths * since_ancestor * (keys @ keys.mT),
        strengths * (values - since_start * (keys @ matrix)),
        upper=False,
        unitriangular=True,
    )
    return since_start * (queries @ matrix) + (since_ancestor * (queries @ keys.mT)) @ updates, updates, decays
