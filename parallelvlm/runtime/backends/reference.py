"""A layer in plain PyTorch. It calls each projection as a module, so it serves any device and any kind of weight."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from parallelvlm.kernels.plan import MAX_ROWS
from parallelvlm.runtime import ops
from parallelvlm.runtime.placement import device_of, whole_weight
from parallelvlm.runtime.recurrence import Recurrence
from parallelvlm.runtime.rows import Rows
from parallelvlm.runtime.specs import Attention, Experts, GatedDelta, LayerSpec

UNIT_EPSILON = 1e-6  # under the root, where Gated DeltaNet scales its queries and keys to unit length


class AttentionMixer:
    def __init__(self, spec: Attention, sample: Tensor) -> None:
        """`sample` is a row of input, [1, 1, width]."""
        self.spec = spec
        # Under tensor parallelism this process has only some of the heads, and only the projection knows how many.
        self.key_heads: int = spec.key(sample).shape[-1] // spec.head_size

    def _turned(self, heads: Tensor, norm: int, cos: Tensor, sin: Tensor) -> Tensor:
        """[1, rows, heads, head size] to [heads, rows, head size]."""
        if self.spec.head_norms:
            heads = self.spec.head_norms[norm].module(heads)
        return ops.rope(heads[0].transpose(0, 1), cos, sin)

    def queries(self, projected: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """From the query projection's output: the queries, and the gates, which may be empty."""
        size = self.spec.head_size
        heads = projected.unflatten(-1, (-1, size * (1 + self.spec.is_gated)))
        return self._turned(heads[..., :size], 0, cos, sin), heads[0, ..., size:].flatten(1)

    def attend(self, queries: Tensor, rows: Rows, index: int) -> Tensor:
        """[heads, rows, head size] to [rows, heads * head size], once the caches have the rows' own keys."""
        mixed = []
        for segment, own in rows.by_segment(queries):
            prefix, (keys, values) = segment.read(index)
            heads = ops.attention(own, keys, values, self.spec.scale, segment.span.mask, prefix)
            mixed.append(heads.transpose(0, 1).flatten(1))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def write(self, x: Tensor, rows: Rows, index: int) -> None:
        """Puts the rows' keys and values into their caches."""
        spec = self.spec
        keys = self._turned(spec.key(x).unflatten(-1, (-1, spec.head_size)), 1, rows.cos, rows.sin)
        values = spec.value(x)[0].unflatten(-1, (-1, spec.head_size)).transpose(0, 1)
        for segment, own_keys, own_values in rows.by_segment(keys, values):
            segment.write(index, own_keys, own_values)

    def __call__(self, x: Tensor, rows: Rows, index: int) -> Tensor:
        spec = self.spec
        queries, gates = self.queries(spec.query(x), rows.cos, rows.sin)
        self.write(x, rows, index)
        mixed = self.attend(queries, rows, index)
        if spec.is_gated:
            mixed = mixed * gates.sigmoid()
        return torch.as_tensor(spec.output(mixed[None]))


class Updates(NamedTuple):
    """A `Trace`, from which the state after any path is one matrix product away."""

    inputs: Tensor  # [rows, channels], of the convolution
    keys: Tensor  # [heads, rows, key size]
    updates: Tensor  # [heads, rows, value size]
    decays: Tensor  # [heads, rows]: the log of the decay along the row's whole path

    def after(self, before: Recurrence, path: Sequence[int]) -> Recurrence:
        rows = ops.to_device(path, before.matrix.device)
        decays = self.decays[:, rows, None]
        last = decays[:, -1:]
        keys = self.keys[:, rows] * (last - decays).exp()
        matrix = torch.baddbmm(before.matrix * last.exp(), keys.mT, self.updates[:, rows])
        history = torch.cat([before.history, self.inputs[rows]])[-len(before.history) :]
        return Recurrence(matrix, history.clone())


class DeltaMixer:
    def __init__(self, spec: GatedDelta, device: torch.device) -> None:
        self.spec = spec
        self.taps = whole_weight(spec.convolution)[:, 0].T.to(device, torch.float32)  # [taps, channels]
        self.rates = whole_weight(spec.module, "A_log").to(device, torch.float32).exp()
        self.biases = whole_weight(spec.module, "dt_bias").to(device, torch.float32)

    def initial(self, dtype: torch.dtype) -> Recurrence:
        spec, (taps, channels) = self.spec, self.taps.shape
        matrix = self.taps.new_zeros(spec.value_heads, spec.key_size, spec.value_size)
        return Recurrence(matrix, self.taps.new_zeros(taps - 1, channels, dtype=dtype))

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, [value heads, rows, size] each, in float32."""
        spec = self.spec
        key_width = spec.key_heads * spec.key_size
        pairs, values = convolved.float().tensor_split([2 * key_width], 1)
        pairs = pairs.unflatten(1, (2, spec.key_heads, spec.key_size)).permute(1, 2, 0, 3)
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
        queries, keys = pairs.repeat_interleave(spec.value_heads // spec.key_heads, 1)
        return queries * spec.key_size**-0.5, keys, values.unflatten(1, (spec.value_heads, -1)).transpose(0, 1)

    def _step(
        self, before: Recurrence, inputs: Tensor, decays: Tensor, strengths: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Updates]:
        """[rows, value heads, value size], for a tree or a short chain."""
        if mask is None:
            mask = inputs.new_ones(len(inputs), len(inputs), dtype=torch.bool).tril()
        mask = ops.to_device(mask, inputs.device)
        queries, keys, values = self._heads(silu(ops.tree_convolution(inputs, before.history, self.taps, mask)))
        mixed, updates, decays = ops.gated_delta(queries, keys, values, decays.T, strengths.T, before.matrix, mask)
        return mixed.transpose(0, 1), Updates(inputs.clone(), keys, updates, decays)

    def __call__(self, x: Tensor, rows: Rows, index: int) -> Tensor:
        spec = self.spec
        decays = -self.rates * softplus(spec.time_step(x)[0].float() + self.biases)
        strengths = spec.strength(x)[0].sigmoid().float()
        mixed = []
        for segment, *own in rows.by_segment(spec.qkv(x)[0], decays, strengths):
            scan, mask = segment.scans[index], segment.span.mask
            steps = (part.split(MAX_ROWS if mask is None else len(mask)) for part in own)
            for inputs, own_decays, own_strengths in zip(*steps, strict=True):
                heads, trace = self._step(scan.accept(), inputs, own_decays, own_strengths, mask)
                scan.record(trace, len(inputs))
                mixed.append(heads)
        heads = torch.cat(mixed).to(x.dtype).flatten(0, 1)
        gated = spec.gated_norm.module(heads, spec.gate(x).reshape(heads.shape))
        return torch.as_tensor(spec.output(gated.reshape(*x.shape[:2], -1)))


class ReferenceLayer:
    @torch.no_grad()
    def __init__(self, spec: LayerSpec) -> None:
        self.spec, self.device = spec, device_of(spec.module)
        gain = spec.mixer_norm.module.weight
        self.mixer = (
            AttentionMixer(spec.mixer, torch.zeros(1, 1, len(gain), dtype=gain.dtype, device=self.device))
            if isinstance(spec.mixer, Attention)
            else DeltaMixer(spec.mixer, self.device)
        )

    @property
    def attention(self) -> AttentionMixer | None:
        return self.mixer if isinstance(self.mixer, AttentionMixer) else None

    @property
    def nbytes(self) -> int:
        """The size of its weights."""
        modules = [part for each in (self.spec.mixer, self.spec.mlp) for part in each.module.modules()]
        packed = sum(part.matrix.nbytes for part in modules if hasattr(part, "matrix"))
        return packed + sum(weight.nbytes for part in modules for weight in part.parameters(recurse=False))

    @property
    def routed_bytes(self) -> int:
        """The size of the experts that a router chooses among."""
        routed = self.spec.mlp.routed if isinstance(self.spec.mlp, Experts) else None
        return sum(weight.nbytes for weight in routed.parameters()) if routed else 0

    @cached_property
    def step_bytes(self) -> int:
        """The size of the weights that one row reads."""
        mlp, routed = self.spec.mlp, self.routed_bytes
        return self.nbytes - routed + (routed * mlp.chosen // mlp.count if routed and isinstance(mlp, Experts) else 0)

    def mask_bytes(self, dtype: torch.dtype) -> int:
        """For each key, the size of attention's mask in a prefill, as booleans and as numbers. CUDA builds none."""
        if not self.attention or self.device.type == "cuda":
            return 0
        return ops.MASKED_ROWS * self.attention.spec.group * (1 + dtype.itemsize)

    def _project_queries(self, normed: Tensor) -> Tensor:
        assert self.attention
        return torch.as_tensor(self.attention.spec.query(normed))

    def queries(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[heads, rows, head size], for the attention-guided selector."""
        assert self.attention
        return self.attention.queries(self._project_queries(self.spec.mixer_norm.module(hidden[None])), cos, sin)[0]

    def __call__(self, hidden: Tensor, rows: Rows, index: int, normed: Tensor | None = None) -> Tensor:
        """`index` is this layer's place in the stack. `normed` is attention's input, if not the norm of `hidden`."""
        spec, hidden = self.spec, hidden[None]  # a hook expects a batch
        hidden = hidden + self.mixer(spec.mixer_norm.module(hidden) if normed is None else normed[None], rows, index)
        return torch.add(hidden, spec.mlp.module(spec.mlp_norm.module(hidden)))[0]
