"""The block drafter on the CPU kernels: one call for each layer, in place of a hundred small operations."""

import math

import torch
from torch import Tensor

from parallelvlm.drafting.block.model import BlockModel
from parallelvlm.drafting.block.network import BlockLayer, BlockNetwork, RmsNorm
from parallelvlm.kernels.cpu import CpuBackend, FusedLayer, PackedMatrix, PassPlan
from parallelvlm.kernels.cpu.block import BlockKernel
from parallelvlm.kernels.plan import RowSpan, describe_cache
from parallelvlm.runtime.stack import TextStack

# DFlash drafts well with a shorter block than it was trained for, and past this many a row is no longer nearly free.
SHORTEST_BLOCK = 8


class _PackedBlockLayer:
    def __init__(self, backend: CpuBackend, layer: BlockLayer, context_norm: RmsNorm) -> None:
        def pack(*linears: torch.nn.Linear, gated: bool = False) -> PackedMatrix:
            return PackedMatrix(backend, [each.weight for each in linears], [each.bias for each in linears], gated)

        attention, mlp = layer.self_attn, layer.mlp
        matrices = [
            pack(attention.q_proj, attention.k_proj, attention.v_proj),
            pack(attention.o_proj),
            pack(mlp.gate_proj, mlp.up_proj, gated=True),
            pack(mlp.down_proj),
        ]
        later_norms = (layer.post_attention_layernorm, attention.q_norm, attention.k_norm)
        self.for_block, self.for_context = (
            FusedLayer(
                backend,
                matrices,
                [norm.weight for norm in (first_norm, *later_norms)],
                head_size=attention.size,
                epsilon=first_norm.epsilon,
                scale=attention.size**-0.5,
            )
            for first_norm in (layer.input_layernorm, context_norm)
        )
        convolutions = [each for each in (layer.attention_conv, layer.mlp_conv) if each]
        parts = [(pack(each.kernel_projection), each.base_kernel) for each in convolutions]
        window = 0 if attention.window == math.inf else int(attention.window)
        self.kernel = BlockKernel(backend, parts, attention.causal, window, attention.window_from_anchor)


class FusedBlockModel(BlockModel):
    def __init__(
        self,
        backend: CpuBackend,
        network: BlockNetwork,
        stack: TextStack,
        vocabulary: Tensor | None = None,
        head: Tensor | None = None,
    ) -> None:
        self._layers = [_PackedBlockLayer(backend, layer, network.hidden_norm) for layer in network.layers]
        del network.layers[:]
        super().__init__(network, stack, vocabulary, head)
        qwen3 = self.config.qwen3
        self._key_heads, self._head_size = qwen3.num_key_value_heads, qwen3.head_dim
        self._write_cache = backend.library.pvlm_write_cache
        self._rotation = [torch.empty(0, self._head_size)] * 2  # cos and sin for the first positions

    def _plan(self, first: int, rows: int, memory: list[Tensor]) -> tuple[PassPlan, list[Tensor]]:
        """Plans a pass for rows from position `first` on, after any `memory`. It also gives their KV buffers."""
        rotation = self._rotation
        if len(rotation[0]) < first + rows:
            rotation = self._rotation = self.network.rotation(rotation[0], torch.arange(2 * (first + rows)))
        own = [torch.empty(2, self._key_heads, rows, self._head_size, dtype=torch.float32) for _ in self._layers]
        caches = [describe_cache(buffer, rows, prefix) for buffer, prefix in zip(own, memory or own, strict=True)]
        span = RowSpan(rows, first, first) if memory else RowSpan(rows, 0)
        cos, sin = (table[first : first + rows] for table in rotation)
        return PassPlan(cos, sin, [span], [caches]), own

    def _keys_and_values(self, states: Tensor, first: Tensor) -> list[Tensor]:
        context, (plan, fresh) = self.network.fc(states), self._plan(int(first), len(states), [])
        for index, layer in enumerate(self._layers):
            layer.for_context(context, plan, index, self._write_cache)
        return fresh

    def _hidden(self, block: Tensor, position: Tensor, memory: list[Tensor], depth: int) -> Tensor:
        first = self.config.first_slot
        hidden = block[0, : max(SHORTEST_BLOCK, first + depth)]
        memory = [layer.contiguous() for layer in memory]
        plan, _buffers = self._plan(int(position), len(hidden), memory)
        for index, layer in enumerate(self._layers):
            layer.for_block(hidden, plan, index, layer.kernel)
        return torch.as_tensor(self.network.norm(hidden[first : first + depth]))
