"""Modules whose weights stay in 4 or 8 bits. The kernels read those as they are, and PyTorch dequantises them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from parallelvlm.kernels.quantized import TENSORS, QuantizedWeight, pack_nibbles

SENSITIVE_BITS = 8
EDGE_SHARE = 1 / 8  # of the layers, at each end: in 4 bits, their down projections cause a third of the divergence
ROUNDING_GROUPS = {8: 128, 4: 32}  # by bits


def is_edge(layer: int, layers: int) -> bool:
    """Whether this layer's down projection keeps `SENSITIVE_BITS` when the model is rounded."""
    return min(layer, layers - 1 - layer) < math.ceil(EDGE_SHARE * layers)


def rounded(weight: Tensor, bits: int) -> QuantizedWeight:
    """To the nearest level of each group's range, on any device. The CPU kernels have a rounding of their own."""
    inputs, group, top = weight.shape[1], ROUNDING_GROUPS[bits], 2**bits - 1
    groups = pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / top).clamp(min=torch.finfo(torch.float32).tiny).bfloat16()
    zeros = (-low / scales).round().clamp(max=top)
    levels = (groups / scales[..., None] + zeros[..., None]).round_().clamp_(0, top).flatten(1)[:, :inputs].byte()
    if bits == 4:
        return QuantizedWeight("int4", inputs, group, pack_nibbles(levels), scales, zeros.byte())
    return QuantizedWeight("int8", inputs, group, levels.contiguous(), scales, zeros.byte())


class QuantizedMatrix(nn.Module):
    """Until its weight is stored, a buffer of that size stands in for it, so that a device map leaves it room."""

    levels: Tensor

    def __init__(self, shape: tuple[int, ...], bits: int) -> None:
        nn.Module.__init__(self)  # and not that of nn.Linear
        self.shape, self.bits, self._is_hf_initialized = shape, bits, True
        room = torch.empty(math.prod(shape) * bits // 8, dtype=torch.uint8, device="meta")
        self.register_buffer("levels", room, persistent=False)

    def store(self, weight: QuantizedWeight) -> None:
        device = self.levels.device
        del self.levels
        for name, tensor in weight.tensors.items():
            setattr(self, name, nn.Parameter(tensor.to(device).contiguous(), requires_grad=False))
        self.bits, self._form = weight.bits, replace(weight, **dict.fromkeys(TENSORS))  # type: ignore[arg-type]

    @property
    def stored(self) -> QuantizedWeight:
        return replace(self._form, **{name: self._parameters.get(name) for name in TENSORS})  # type: ignore[arg-type]


class QuantizedLinear(QuantizedMatrix, nn.Linear):
    """It is an `nn.Linear` so that peft can adapt it."""

    def __init__(self, like: nn.Linear, bits: int) -> None:
        super().__init__((like.out_features, like.in_features), bits)
        self.out_features, self.in_features = self.shape
        self.bias, self._dtype = like.bias, like.weight.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy. Before that is stored, transformers may initialise an empty one."""
        return self.stored.dequantized(self._dtype) if "levels" in self._parameters else torch.empty(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.stored.dequantized(x.dtype), self.bias)


class QuantizedExperts(nn.Module):
    """Stands in for transformers' routed experts."""

    def __init__(self, like: Any, bits: int) -> None:
        super().__init__()
        self.num_experts, width, inner = like.down_proj.shape
        shapes = [(self.num_experts, inner, width)] * 2 + [(self.num_experts, width, inner)]
        self.matrices: Any = nn.ModuleList(QuantizedMatrix(shape, bits) for shape in shapes)  # no adapter names these
        self.act_fn = like.act_fn

    @property
    def stored(self) -> list[QuantizedWeight]:
        """The gates, the up projections and the down projections."""
        return [matrix.stored for matrix in self.matrices]

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`choices` and `weights` are [rows, chosen]."""
        stored, out = self.stored, torch.zeros_like(x)
        for expert in choices.unique().tolist():
            rows, ranks = torch.where(choices == expert)
            gate, up, down = (each[expert].dequantized(x.dtype) for each in stored)
            inner = self.act_fn(linear(x[rows], gate)) * linear(x[rows], up)
            out.index_add_(0, rows, (linear(inner, down) * weights[rows, ranks, None]).to(x.dtype))
        return out


def weight_of(module: Any) -> Tensor | QuantizedWeight:
    """A layer's weight in the form in which it is held, quantised or not."""
    return module.stored if isinstance(module, QuantizedMatrix) else module.weight


def expert_weights(routed: Any) -> list[Any]:
    """The gates, the up projections and the down projections as they are held, [experts, outputs, inputs] each."""
    if isinstance(routed, QuantizedExperts):
        return routed.stored
    return [*routed.gate_up_proj.data.chunk(2, 1), routed.down_proj.data]
