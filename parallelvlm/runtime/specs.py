"""What a language model is made of. A family declares it, and each back end builds its layers from the declaration.

The parts are the model's own modules, so a projection may be quantised, adapted, sharded or offloaded.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from parallelvlm.kernels.plan import DeltaShape
from parallelvlm.runtime.hooks import callers_hooks, is_callers

Part = TypeVar("Part", bound="Parts")
Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class Parts:
    """Some of a module's children, by their roles."""

    module: Any

    def _children(self) -> Iterator[tuple[str, Any]]:
        return ((role.name, getattr(self, role.name)) for role in fields(self)[1:])

    @property
    def projections(self) -> list[Any]:
        return [part for _, part in self._children() if hasattr(part, "in_features")]

    def with_projections(self: Part, convert: Convert) -> Part:
        """The same around other projections. The model itself is left as it is."""
        converted = {part: convert(part) for part in self.projections}
        twin = copy.copy(self.module)
        twin._modules = {name: converted.get(child, child) for name, child in self.module._modules.items()}
        return replace(
            self, module=twin, **{role: converted[part] for role, part in self._children() if part in converted}
        )


@dataclass(frozen=True)
class RmsNorm:
    module: Any
    epsilon: float
    offset: float = 0.0  # it multiplies by this plus its weight

    @property
    def gain(self) -> Tensor:
        """What the norm multiplies by, in float32."""
        return torch.add(self.module.weight.detach().float(), self.offset)


@dataclass(frozen=True)
class Attention(Parts):
    """Causal attention with RoPE, which turns as much of each head as the rotary module has angles for."""

    query: Any
    key: Any
    value: Any
    output: Any
    head_size: int
    group: int  # query heads for each key head
    scale: float
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # of each query head, and of each key head
    is_gated: bool = False  # after each head, `query` also gives a gate for that head's output


@dataclass(frozen=True)
class GatedDelta(Parts):
    """Gated DeltaNet (arXiv 2412.06464). In place of a KV cache it has a matrix for each value head."""

    qkv: Any
    convolution: Any  # causal and depthwise, over the queries, keys and values
    strength: Any  # the paper's beta, before its sigmoid
    time_step: Any  # a row's decay is exp(-exp(A_log) * softplus(time_step + dt_bias)), with the module's parameters
    gate: Any
    gated_norm: RmsNorm  # of each value head, whose output is then multiplied by the SiLU of its gate
    output: Any
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def shape(self) -> DeltaShape:
        taps = self.convolution.kernel_size[0]
        return DeltaShape(taps, self.key_heads, self.key_size, self.value_heads, self.value_size)


def _is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


@dataclass(frozen=True)
class GatedMlp(Parts):
    gate: Any
    up: Any
    activation: Any
    down: Any
    width: int

    @property
    def is_swiglu(self) -> bool:
        return _is_silu(self.activation)


@dataclass(frozen=True)
class Experts(Parts):
    """Gated MLPs, of which each row goes through the `chosen` that the router scores best.

    Their outputs are weighted by the softmax of those scores. Every row also goes through any `shared` expert,
    which is weighted by the sigmoid of `shared_gate`.
    """

    router: Any  # its weight is [experts, the model's width]
    routed: Any  # its gate_up_proj is [experts, 2 * inner width, the model's], and its down_proj the other way
    activation: Any
    chosen: int
    width: int  # of all that one row passes through, together
    shared: GatedMlp | None = None
    shared_gate: Any = None

    @property
    def count(self) -> int:
        return int(self.routed.num_experts)

    @property
    def is_swiglu(self) -> bool:
        return _is_silu(self.activation)


@dataclass(frozen=True)
class LayerSpec:
    """x += mixer(mixer_norm(x)), and then x += mlp(mlp_norm(x))."""

    module: Any
    mixer_norm: RmsNorm
    mixer: Attention | GatedDelta
    mlp_norm: RmsNorm
    mlp: GatedMlp | Experts

    @property
    def norms(self) -> list[RmsNorm]:
        head_norms = self.mixer.head_norms if isinstance(self.mixer, Attention) else [self.mixer.gated_norm]
        return [self.mixer_norm, self.mlp_norm, *(head_norms or ())]

    @property
    def projections(self) -> list[Any]:
        return [*self.mixer.projections, *self.mlp.projections]

    @property
    def is_stock(self) -> bool:
        """None of a caller's own code is in it, so kernels may stand in for its parts."""
        parts = (self.mlp.module, *(norm.module for norm in self.norms))
        return not (any(is_callers(type(part)) for part in parts) or any(callers_hooks(self.module)))

    def with_projections(self, convert: Convert) -> "LayerSpec":
        return replace(self, mixer=self.mixer.with_projections(convert), mlp=self.mlp.with_projections(convert))


@dataclass(frozen=True)
class DecoderSpec:
    module: Any
    embedding: nn.Embedding
    rotary: Any
    axes: int  # of its positions: one, or three for M-RoPE
    layers: Sequence[LayerSpec]
    norm: Any
    head: Any
