"""A layer's MLP or experts on the Triton kernels. Each adds its output to the residual."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parallelvlm.kernels import gpu
from parallelvlm.kernels.plan import MAX_ROWS
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends.triton_products import Products
from parallelvlm.runtime.hooks import is_callers
from parallelvlm.runtime.packing import is_plain
from parallelvlm.runtime.quantized import QuantizedExperts, expert_weights
from parallelvlm.runtime.specs import Experts, GatedMlp

# It takes the normed rows, the residual and a decode pass's plan, which tells the padding rows.
Mlp = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class ModuleMlp:
    """The model's own code, which may wait for the device."""

    def __init__(self, spec: GatedMlp | Experts) -> None:
        self._module = spec.module

    def __call__(self, x: Tensor, residual: Tensor, plan: Tensor | None = None) -> Tensor:
        return torch.add(residual, self._module(x[None])[0])


class SwigluKernels:
    def __init__(self, spec: GatedMlp, device: torch.device) -> None:
        self._gate_up, self._down = Products(device, spec.gate, spec.up), Products(device, spec.down)

    def __call__(self, x: Tensor, residual: Tensor | None, plan: Tensor | None = None) -> Tensor:
        return self._down.added_to(residual, self._gate_up.swiglu(x))


def _has_only(module: Any, names: set[str], like: Tensor) -> bool:
    """Whether it is a stock module whose parameters are these, unquantised and whole, where `like` is."""
    parameters = dict(module.named_parameters())
    kinds = {(type(each.data), each.dtype, each.device, each.is_contiguous()) for each in parameters.values()}
    is_stock = is_plain(module) and not is_callers(type(module))
    return is_stock and parameters.keys() == names and kinds == {(Tensor, like.dtype, like.device, True)}


def _experts_fit(routed: Any, like: Tensor) -> bool:
    """Quantised ones must have their inputs in order, since all experts read the same rows."""
    if not isinstance(routed, QuantizedExperts):
        return _has_only(routed, {"gate_up_proj", "down_proj"}, like)
    gates, ups, downs = routed.stored
    in_order = all(each.order is None for each in (gates, ups, downs))
    return in_order and gates.is_like(ups) and gpu.on_tensor_cores(like.device, like.dtype)


class ExpertKernels:
    """A prefill runs the model's own module, which is on PyTorch's grouped product."""

    def __init__(self, spec: Experts, device: torch.device) -> None:
        self._spec, self._many_rows = spec, ModuleMlp(spec)
        self._weights = expert_weights(spec.routed)
        self._shared = SwigluKernels(spec.shared, device) if spec.shared else None
        self._scorers = [spec.router, spec.shared_gate] if spec.shared else [spec.router]

    @staticmethod
    def fits(spec: Experts, like: Tensor) -> bool:
        if not (spec.is_swiglu and _experts_fit(spec.routed, like)):
            return False
        (count, inner, width), _, down_shape = (tuple(each.shape) for each in expert_weights(spec.routed))
        shared = spec.shared
        return (
            _has_only(spec.router, {"weight"}, like)
            and spec.router.weight.shape == (count, width)
            and down_shape == (count, width, inner)
            and (not shared or _has_only(spec.shared_gate, {"weight"}, like))
            and (not shared or (shared.is_swiglu and is_plain(shared.module) and not is_callers(type(shared.module))))
        )

    def __call__(self, x: Tensor, residual: Tensor, plan: Tensor | None = None) -> Tensor:
        if len(x) > MAX_ROWS:
            return self._many_rows(x, residual)
        spec, scorers = self._spec, [scorer.weight for scorer in self._scorers]
        product = gpu.linear if len(x) <= gpu.MAX_LINEAR_ROWS and gpu.on_tensor_cores(x.device, x.dtype) else ops.linear
        scores, shared_scores = product(x, scorers).tensor_split([len(spec.router.weight)], 1)
        choices, weights = gpu.route(scores, spec.chosen, plan)
        outputs = gpu.experts(x, choices, self._weights)
        shared = (self._shared(x, None), shared_scores) if self._shared else None
        return gpu.mix_experts(outputs, choices, weights, residual, shared)


def mlp_for(spec: GatedMlp | Experts, like: Tensor) -> Mlp:
    """`like` has the type and the device of the layer's activations."""
    if isinstance(spec, GatedMlp):
        return SwigluKernels(spec, like.device) if spec.is_swiglu else ModuleMlp(spec)
    return ExpertKernels(spec, like.device) if ExpertKernels.fits(spec, like) else ModuleMlp(spec)
