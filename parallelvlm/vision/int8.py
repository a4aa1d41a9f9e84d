"""A vision tower's layer as one call of the 8-bit kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallelvlm.kernels.cpu.int8 import EncoderLayer, Norm
from parallelvlm.runtime.packing import Packer, is_plain_linear


class Parts(NamedTuple):
    attention: Any
    norms: list[Any]
    projections: list[list[Any]]  # for the four products: queries, keys and values; output; up, or gate and up; down
    activation: Any


def _parts(layer: Any) -> Parts | None:
    kind = type(layer).__name__
    if kind in ("SiglipEncoderLayer", "SmolVLMEncoderLayer"):
        attention, mlp = layer.self_attn, layer.mlp
        projections = [
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.out_proj],
            [mlp.fc1],
            [mlp.fc2],
        ]
        return Parts(attention, [layer.layer_norm1, layer.layer_norm2], projections, mlp.activation_fn)
    if kind in ("Qwen2_5_VLVisionBlock", "Qwen3VLVisionBlock"):
        attention, mlp = layer.attn, layer.mlp
        gated = hasattr(mlp, "gate_proj")
        feed_forward = (
            [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]] if gated else [[mlp.linear_fc1], [mlp.linear_fc2]]
        )
        return Parts(
            attention, [layer.norm1, layer.norm2], [[attention.qkv], [attention.proj], *feed_forward], mlp.act_fn
        )
    return None


def is_untouched(module: nn.Module) -> bool:
    """transformers hooks attention only to record its weights, which nothing here asks for."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" not in vars(module) and all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
    )


def _norm(module: Any) -> Norm:
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.bias, module.eps)
    return Norm(module.weight, None, module.variance_epsilon)


class Int8Forward:
    """Stands in for a layer's `forward`. Its arguments are SigLIP's, or Qwen's."""

    def __init__(self, layer: Any, packer: Packer) -> None:
        parts = _parts(layer)
        assert parts and packer.int8
        attention, (qkv, output, up, down) = parts.attention, parts.projections
        matrices = [packer.quantize(*qkv), packer.quantize(*output), packer.quantize(*up, gated=len(up) == 2)]
        matrices.append(packer.quantize(*down))
        scale = attention.head_dim**-0.5
        self._layer = EncoderLayer(packer.int8, matrices, list(map(_norm, parts.norms)), attention.num_heads, scale)

    @staticmethod
    def fits(layer: Any, packer: Packer) -> bool:
        if not (packer.int8 and (parts := _parts(layer))):
            return False
        activations = ("SiLU", "SiLUActivation") if len(parts.projections[2]) == 2 else ("GELUTanh",)
        return (
            type(parts.activation).__name__ in activations
            and packer.backend.fits_head(parts.attention.head_dim)
            and all(is_plain_linear(linear) for group in parts.projections for linear in group)
            and all(is_untouched(part) for part in layer.modules() if part is not layer)
        )

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        position_embeddings: tuple[Tensor, ...] = (),
        **_: object,
    ) -> Tensor:
        hidden = hidden_states.clone(memory_format=torch.contiguous_format)  # the tower may keep each layer's output
        if cu_seqlens is not None:  # [rows, width], in windows
            self._layer(hidden, [part.float().contiguous() for part in position_embeddings], cu_seqlens.int())
            return hidden
        for index, picture in enumerate(hidden):  # [pictures, rows, width]
            self._layer(picture, slots=None if attention_mask is None else _unmasked(attention_mask[index]))
        return hidden


def _unmasked(mask: Tensor) -> Tensor:
    """The patches that are not padding, from a mask [1, queries, keys] that is the same for every query."""
    seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
    return seen.nonzero()[:, 0]
