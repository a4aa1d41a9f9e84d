"""The layer loop on the Triton kernels."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from parallelvlm.kernels import gpu
from parallelvlm.kernels.plan import MAX_ROWS, Span, describe_cache, describe_pass
from parallelvlm.runtime import ops
from parallelvlm.runtime.adapters import adapted_layers
from parallelvlm.runtime.cache import KVCache, Segment
from parallelvlm.runtime.graphs import Replay, can_capture, padded_rows
from parallelvlm.runtime.hooks import has_forward_hooks, is_stock_layer
from parallelvlm.runtime.layers import ModuleLayer, Rows
from parallelvlm.runtime.packing import is_plain_linear
from parallelvlm.runtime.placement import is_resident
from parallelvlm.runtime.prompt import text_positions
from parallelvlm.runtime.stack import Chunks, Ids, Recorder, Tap, TextStack


class ModuleProducts:
    """A layer's projections as the model's own modules, which may be quantised, adapted or sharded."""

    def __init__(self, layer: Any) -> None:
        attention, self._mlp = layer.self_attn, layer.mlp
        self._qkv, self._output = (attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj

    def qkv(self, x: Tensor) -> Sequence[Tensor]:
        return [project(x).to(x.dtype) for project in self._qkv]  # which is the cache's type

    def output(self, x: Tensor) -> Tensor:
        return self._output(x).to(x.dtype)  # type: ignore[no-any-return]

    def mlp(self, x: Tensor, residual: Tensor) -> Tensor:
        mlp = self._mlp
        return torch.add(residual, mlp.down_proj(gpu.swiglu(mlp.gate_proj(x), mlp.up_proj(x))))


class FusedProducts(ModuleProducts):
    """The same for a few rows, in four launches in place of nine."""

    def fits(self, device: torch.device) -> bool:
        mlp = self._mlp
        unbiased = (self._output, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        return (
            all(is_fusable(part, device) for part in (*self._qkv, *unbiased))
            and all(part.bias is None for part in unbiased)
            and len({part.bias is None for part in self._qkv}) == 1
        )

    def qkv(self, x: Tensor) -> Sequence[Tensor]:
        weights, biases = [part.weight for part in self._qkv], [part.bias for part in self._qkv]
        return torch.split(gpu.linear(x, weights, None if biases[0] is None else biases), list(map(len, weights)), 1)

    def output(self, x: Tensor) -> Tensor:
        return gpu.linear(x, [self._output.weight])

    def mlp(self, x: Tensor, residual: Tensor) -> Tensor:
        mlp = self._mlp
        inner = gpu.gated_linear(x, mlp.gate_proj.weight, mlp.up_proj.weight)
        return gpu.linear(inner, [mlp.down_proj.weight], residual=residual)


def is_fusable(linear: Any, device: torch.device) -> bool:
    is_plain = is_plain_linear(linear, device.type) and linear.weight.is_contiguous()
    return is_plain and gpu.on_tensor_cores(device, linear.weight.dtype)


class TritonLayer(ModuleLayer):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._modules, fused = ModuleProducts(module), FusedProducts(module)
        self._few_rows = fused if fused.fits(self.device) else self._modules

    @staticmethod
    def fits(module: Any) -> bool:
        """The kernels stand in for the norms and the MLP's own code, so nothing may have hooked into those."""
        norms = [part for name, part in module.named_modules() if name.endswith("norm")]
        return (
            is_stock_layer(module)
            and gpu.fits_head(module.self_attn.head_dim)
            and all(is_resident(norm.weight) for norm in norms)
            and not any(map(has_forward_hooks, (module.mlp, *norms)))
        )

    def __call__(self, hidden: Tensor, rows: Rows, index: int) -> Tensor:
        """A pass of any length, such as a prefill, with PyTorch's flash attention."""
        plan = describe_pass([span._replace(slots=None, mask=None) for _, span in rows.segments])
        where = torch.tensor([describe_cache(cache.layers[index], span.own_end) for cache, span in rows.segments])
        plan, where = ops.to_device(plan, self.device), ops.to_device(where, self.device)
        return self._run(hidden, rows.cos, rows.sin, plan, where, lambda q: self.attend(q.transpose(0, 1), rows, index))

    def step(self, hidden: Tensor, cos: Tensor, sin: Tensor, plan: Tensor, cache: Tensor, pruned: bool) -> Tensor:
        """A decode pass, which reads where it stands from the device: `plan` and `cache` are as in plan.py."""

        def attend(queries: Tensor) -> Tensor:
            return gpu.attention(queries, plan, cache, self.key_heads, self.scale, pruned).flatten(1)

        return self._run(hidden, cos, sin, plan, cache, attend)

    def _run(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, plan: Tensor, cache: Tensor, attend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        module, attention = self._module, self._attention
        products = self._few_rows if len(hidden) <= gpu.MAX_LINEAR_ROWS else self._modules
        epsilon = attention.config.rms_norm_eps
        gains = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
        with torch.cuda.device_of(hidden):  # Triton launches on the current device
            _, normed = gpu.add_rms_norm(hidden, None, module.input_layernorm.weight, epsilon)
            queries, keys, values = (part.unflatten(-1, (-1, self.head_size)) for part in products.qkv(normed))
            queries = gpu.rope_and_cache(queries, keys, values, cos, sin, plan, cache, gains, epsilon)
            update = products.output(attend(queries))
            hidden, normed = gpu.add_rms_norm(hidden, update, module.post_attention_layernorm.weight, epsilon)
            return products.mlp(normed, hidden)


class TritonStack(TextStack):
    """Decode passes run on fixed buffers, padded to a few row counts, and as CUDA graphs where they can."""

    queues = True

    def __init__(self, decoder: Any, head: Any, axes: int) -> None:
        super().__init__(decoder, head, axes)
        self._layers = [TritonLayer(layer) for layer in decoder.layers]
        self.layers, self.backend = list(self._layers), "triton"
        # A graph holds addresses, so the weights must outlive it even if their owner moves the model.
        self._weights = [weight.data for module in (decoder, head) for weight in module.parameters()]
        # A graph would go on with the adapter that was active when it was captured.
        self._capture = self.is_whole and can_capture(self.device) and not any(map(adapted_layers, (decoder, head)))
        self.passes: dict[tuple[bool, tuple[int, ...]], Replay] = {}  # by the first two arguments of `_pass`

    def _replay_of(self, pruned: bool, taps: tuple[int, ...]) -> Replay:
        if (pruned, taps) not in self.passes:  # through a proxy, so that dropping a decoder frees the card at once
            function = partial(TritonStack._pass, weakref.proxy(self), pruned, taps)
            self.passes.setdefault((pruned, taps), Replay(function, self.device, self._capture))
        return self.passes[pruned, taps]

    def _pass(
        self, pruned: bool, taps: tuple[int, ...], ids: Tensor, positions: Tensor, plan: Tensor, caches: Tensor
    ) -> list[Tensor]:
        """Gives the logits, and the outputs of the layers in `taps`."""
        hidden, (cos, sin), outputs = self.embed(ids), self.rotation(positions), []
        for index, layer in enumerate(self._layers):
            if layer.device != hidden.device:
                hidden, cos, sin, plan, caches = (part.to(layer.device) for part in (hidden, cos, sin, plan, caches))
            hidden = layer.step(hidden, cos, sin, plan, caches[index], pruned)
            if index in taps:
                outputs.append(hidden.to(self.device))
        return [self.logits(hidden), *outputs]

    def _replay(self, ids: Ids, positions: Tensor, segments: Sequence[Segment], tap: Tap | None) -> Tensor:
        rows, spans, idle = len(ids), [span for _, span in segments], padded_rows(len(segments)) - len(segments)
        if pruned := any(span.slots is not None for span in spans):
            spans = [self._with_slots(span) for span in spans]
        caches = torch.tensor([segment.describe() for segment in segments]).transpose(0, 1)
        taps = sorted(set(tap.layers)) if isinstance(tap, Recorder) else range(len(self.layers) if tap else 0)
        logits, *outputs = self._replay_of(pruned, tuple(taps))(
            *(pad(torch.as_tensor(part), (0, padded_rows(rows) - rows)) for part in (ids, positions[:1])),
            describe_pass([*spans, *[Span(0, 0)] * idle]),
            pad(caches, (0, 0, 0, idle)),
        )
        if tap:
            for index, hidden in zip(taps, outputs, strict=True):
                tap(index, hidden[:rows])
        for cache, span in segments:
            cache.length += span.rows
        return logits[:rows]

    def _with_slots(self, span: Span) -> Span:
        if span.slots is not None:
            return span
        return span._replace(slots=torch.arange(span.start + span.rows, device=self.device))

    def _replays(self, rows: int, caches: Sequence[KVCache]) -> bool:
        """A plan holds one address for the kept slots, which layers on another device could not read."""
        unpruned = all(cache.seen is None for cache in caches)
        return rows <= MAX_ROWS and (unpruned or all(layer.device == self.device for layer in self.layers))

    def step(self, ids: Ids, positions: Tensor, segments: Sequence[Segment], tap: Tap | None = None) -> Tensor:
        if not self._replays(len(ids), [cache for cache, _ in segments]):
            return super().step(ids, positions, segments, tap)
        return self._replay(ids, positions, segments, tap)

    def keep_path(self, cache: KVCache, start: int, rows: Sequence[int]) -> None:
        if rows[-1] == len(rows) - 1 or not self.is_whole:
            cache.keep_path(start, rows)
            return
        written = Segment(cache, Span(rows[-1] + 1, start, cache.shared))
        caches, kept = (ops.to_device(torch.tensor(part), self.device) for part in (written.describe(), rows))
        with torch.cuda.device_of(kept):
            gpu.keep_path(caches, start - cache.shared, kept, cache.layers[0])
        cache.length = start + len(rows)

    def prefill_text(self, ids: Ids, position: int, cache: KVCache, tap: Tap | None = None) -> Chunks:
        if not self._replays(len(ids), [cache]):
            return (yield from super().prefill_text(ids, position, cache, tap))
        logits = self._replay(ids, text_positions(position, len(ids)), [cache.segment(len(ids))], tap)
        yield len(self.layers)
        return logits[-1:]

    def uv_scores(self, before: Tensor, after: Tensor, visual: Tensor, directions: Tensor) -> Tensor:
        with torch.cuda.device_of(before):
            return gpu.uv_scores(before, after, visual, directions)
