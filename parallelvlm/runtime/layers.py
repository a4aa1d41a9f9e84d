"""One decoder layer: through the model's own submodules, and as one call of the CPU kernel."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from parallelvlm.kernels.cpu import CpuBackend, FusedLayer, PassPlan
from parallelvlm.kernels.cpu.int8 import Int8Backend, RoundedMatrix
from parallelvlm.runtime import ops
from parallelvlm.runtime.cache import Segment
from parallelvlm.runtime.hooks import is_stock_layer
from parallelvlm.runtime.packing import Packer, is_plain, is_plain_linear
from parallelvlm.runtime.placement import device_of


@dataclass(frozen=True)
class Rows:
    """Where the rows of a pass stand. The same for every layer."""

    cos: Tensor  # [rows, head size]
    sin: Tensor
    segments: Sequence[Segment]  # in the order of the rows
    rounded: bool = False  # whether they may run in 8 bits

    def to(self, device: torch.device) -> "Rows":
        return replace(self, cos=self.cos.to(device), sin=self.sin.to(device))

    def by_segment(self, heads: Tensor) -> Iterator[tuple[Segment, Tensor]]:
        """Each segment with its part of [..., rows, head size]."""
        return zip(self.segments, heads.split([segment.span.rows for segment in self.segments], -2), strict=True)

    @cached_property
    def cpu_plan(self) -> PassPlan:
        spans, caches = [each.span for each in self.segments], [each.describe() for each in self.segments]
        return PassPlan(self.cos, self.sin, spans, caches)


class ModuleLayer:
    """The reference. It calls each projection as a module, so it serves any device and any kind of linear layer."""

    def __init__(self, module: Any) -> None:
        self._module, self._attention = module, module.self_attn
        self.scale: float = self._attention.scaling
        self.head_size: int = self._attention.head_dim
        self.device = device_of(module)
        # Under tensor parallelism this process has only some of the heads, and only the projection knows how many.
        gain = module.input_layernorm.weight
        with torch.no_grad():
            keys = self._attention.k_proj(torch.zeros(1, 1, len(gain), dtype=gain.dtype, device=self.device))
        self.key_heads: int = keys.shape[-1] // self.head_size

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._module.parameters())

    def mask_bytes(self, dtype: torch.dtype) -> int:
        """For each key, the size of attention's mask in a prefill, as booleans and as numbers. CUDA builds none."""
        masked_rows: int = ops.MASKED_ROWS * self._attention.num_key_value_groups
        return 0 if self.device.type == "cuda" else masked_rows * (1 + dtype.itemsize)

    def _heads(self, projected: Tensor, norm_name: str = "") -> Tensor:
        """[1, rows, heads * head size] to [heads, rows, head size]."""
        heads: Tensor = projected.unflatten(-1, (-1, self.head_size))
        if norm := getattr(self._attention, norm_name, None):  # Qwen3 normalises each query and key head
            heads = norm(heads)
        return heads[0].transpose(0, 1)

    def _project_queries(self, normed: Tensor) -> Tensor:
        return self._attention.q_proj(normed)  # type: ignore[no-any-return]

    def queries(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[heads, rows, head size], for the attention-guided selector."""
        normed = self._module.input_layernorm(hidden[None])
        return ops.rope(self._heads(self._project_queries(normed), "q_norm"), cos, sin)

    def attend(self, queries: Tensor, rows: Rows, index: int) -> Tensor:
        """[heads, rows, head size] to [rows, heads * head size], once the caches have the rows' own keys."""
        mixed = []
        for segment, own in rows.by_segment(queries):
            keys, values = segment.read(index)
            mixed.append(ops.attention(own, keys, values, self.scale, segment.span.mask).transpose(0, 1).flatten(1))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def __call__(self, hidden: Tensor, rows: Rows, index: int) -> Tensor:
        """`index` is this layer's place in the caches."""
        module, attention = self._module, self._attention
        normed = module.input_layernorm(hidden[None])  # a hook expects a batch
        queries = ops.rope(self._heads(attention.q_proj(normed), "q_norm"), rows.cos, rows.sin)
        keys = ops.rope(self._heads(attention.k_proj(normed), "k_norm"), rows.cos, rows.sin)
        values = self._heads(attention.v_proj(normed))
        for (segment, own_keys), (_, own_values) in zip(rows.by_segment(keys), rows.by_segment(values), strict=True):
            segment.write(index, own_keys, own_values)
        hidden = hidden + attention.o_proj(self.attend(queries, rows, index)[None])
        return torch.add(hidden, module.mlp(module.post_attention_layernorm(hidden)))[0]


class PackedLayer(ModuleLayer):
    """The same arithmetic over packed weights. It overwrites `hidden`."""

    def __init__(self, module: Any, packer: Packer) -> None:
        super().__init__(module)
        attention, mlp = module.self_attn, module.mlp
        self._int8 = packer.int8.library.pvlm_prefill_layer if packer.int8 else None
        self._query_width = attention.q_proj.out_features
        matrices = [
            packer.pack(attention.q_proj, attention.k_proj, attention.v_proj),
            packer.pack(attention.o_proj),
            packer.pack(mlp.gate_proj, mlp.up_proj, gated=True),
            packer.pack(mlp.down_proj),
        ]
        norms = [module.input_layernorm, module.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self._fused = FusedLayer(
            packer.backend,
            matrices,
            [norm and norm.weight for norm in norms],
            head_size=attention.head_dim,
            epsilon=attention.config.rms_norm_eps,
            scale=self.scale,
        )

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._fused.matrices)

    def mask_bytes(self, dtype: torch.dtype) -> int:
        return 0

    def rounded(self, backend: Int8Backend, bits: int) -> "PackedLayer":
        twin, matrices = copy.copy(self), [RoundedMatrix(backend, matrix, bits) for matrix in self._fused.matrices]
        twin._fused, twin._int8 = self._fused.with_matrices(matrices, matrices[0].layer_kernel), None
        return twin

    @staticmethod
    def fits(module: Any, backend: CpuBackend) -> bool:
        children = (*module.self_attn.named_children(), *module.mlp.named_children())
        return (
            is_stock_layer(module)
            and backend.fits_head(module.self_attn.head_dim)
            and all(is_plain_linear(child) for name, child in children if name.endswith("_proj"))
            and is_plain(module.mlp)
        )

    def _project_queries(self, normed: Tensor) -> Tensor:
        return self._fused.matrices[0](normed)[..., : self._query_width]

    def __call__(self, hidden: Tensor, rows: Rows, index: int) -> Tensor:
        self._fused(hidden, rows.cpu_plan, index, self._int8 if rows.rounded else None)
        return hidden
