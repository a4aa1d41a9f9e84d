"""One decoder layer: through the model's own submodules, and as one call of the CPU kernel."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm.kernels.cpu import CpuBackend, FusedLayer
from parallelvlm.runtime import ops
from parallelvlm.runtime.hooks import is_stock_layer
from parallelvlm.runtime.packing import Packer, is_plain, is_plain_linear
from parallelvlm.runtime.placement import device_of

FUSED_ROWS = 1024  # a longer prompt goes through the kernel in parts, which bounds its scratch memory


class Rows(NamedTuple):
    """Where the rows of a pass stand. The same for every layer."""

    cos: Tensor  # [rows, head size]
    sin: Tensor
    start: int  # the cache slot of the first
    slots: Tensor | None  # the slots attended to; None for all up to the last row's
    mask: Tensor | None  # [rows, tail]: which of the last slots each row sees; None for causal
    rounded: range = range(0)  # the rows of a prefill that may run in 8 bits

    def to(self, device: torch.device) -> "Rows":
        slots = None if self.slots is None else self.slots.to(device)
        return self._replace(cos=self.cos.to(device), sin=self.sin.to(device), slots=slots)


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

    def attend(self, queries: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        """[heads, rows, head size] to [rows, heads * head size], once the cache has the rows' own keys."""
        end = rows.start + queries.shape[1]
        keys, values = cache[:, :, :end] if rows.slots is None else cache.index_select(2, rows.slots)
        return ops.attention(queries, keys, values, self.scale, rows.mask).transpose(0, 1).flatten(1)

    def __call__(self, hidden: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        module, attention, end = self._module, self._attention, rows.start + len(hidden)
        normed = module.input_layernorm(hidden[None])  # a hook expects a batch
        queries = ops.rope(self._heads(attention.q_proj(normed), "q_norm"), rows.cos, rows.sin)
        cache[0, :, rows.start : end] = ops.rope(self._heads(attention.k_proj(normed), "k_norm"), rows.cos, rows.sin)
        cache[1, :, rows.start : end] = self._heads(attention.v_proj(normed))
        hidden = hidden + attention.o_proj(self.attend(queries, rows, cache)[None])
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

    def __call__(self, hidden: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        rounded = rows.rounded if self._int8 and rows.rounded else range(0)
        if (len(hidden) <= FUSED_ROWS and not rounded) or rows.slots is not None or rows.mask is not None:
            self._fused(hidden, rows.cos, rows.sin, cache, rows.start, rows.slots, rows.mask)
            return hidden
        for span in (range(rounded.start), rounded, range(rounded.stop, len(hidden))):
            kernel = self._int8 if span is rounded else None
            for part in _even_parts(span):
                self._fused(hidden[part], rows.cos[part], rows.sin[part], cache, rows.start + part.start, kernel=kernel)
        return hidden


def _even_parts(rows: range) -> list[slice]:
    count = -(-len(rows) // FUSED_ROWS)
    edges = [rows.start + len(rows) * index // count for index in range(count + 1)] if rows else []
    return [slice(*pair) for pair in pairwise(edges)]
