"""A layer's projections on a card."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallelvlm.kernels import gpu
from parallelvlm.kernels.plan import MAX_ROWS
from parallelvlm.kernels.quantized import QuantizedWeight
from parallelvlm.runtime.packing import is_plain_linear
from parallelvlm.runtime.quantized import weight_of


def _are_alike(weights: Sequence[Any]) -> bool:
    if isinstance(first := weights[0], QuantizedWeight):
        return all(first.is_like(each) and each.scales.dtype == first.scales.dtype for each in weights)
    return all(isinstance(each, Tensor) and each.is_contiguous() for each in weights)


class Products:
    """Projections of the same input. A few rows take one launch for all, where the weights allow it.

    Otherwise each runs as the model's own module, which may be another library's, adapted or sharded.
    """

    def __init__(self, device: torch.device, *linears: Any) -> None:
        self._linears, self._weights = linears, list[Any]()
        self._apart: list[Products] = []
        if all(is_plain_linear(linear, device.type) for linear in linears):
            weights = list(map(weight_of, linears))
            if _are_alike(weights) and len({linear.bias is None for linear in linears}) == 1:
                self._weights = weights
            elif any(isinstance(weight, QuantizedWeight) for weight in weights):  # a module would dequantise it whole
                self._apart = [Products(device, linear) for linear in linears]

    def _fuses(self, x: Tensor) -> bool:
        """Quantised weights are cheaper to read again for each tile of a decode pass than to dequantise whole."""
        if not (self._weights and gpu.on_tensor_cores(x.device, x.dtype)):
            return False
        return len(x) <= (gpu.MAX_LINEAR_ROWS if isinstance(self._weights[0], Tensor) else MAX_ROWS)

    @property
    def _biases(self) -> list[Tensor] | None:
        return None if self._linears[0].bias is None else [linear.bias for linear in self._linears]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self._apart:
            return [product(x)[0] for product in self._apart]
        if not self._fuses(x):
            return [linear(x).to(x.dtype) for linear in self._linears]  # which is the state's type
        tiles = [gpu.linear(tile, self._weights, self._biases) for tile in x.split(gpu.MAX_LINEAR_ROWS)]
        return torch.split(torch.cat(tiles) if len(tiles) > 1 else tiles[0], list(map(len, self._weights)), 1)

    def swiglu(self, x: Tensor) -> Tensor:
        """The gated activation of a gate and an up projection."""
        if self._fuses(x) and len(x) <= gpu.MAX_LINEAR_ROWS and not self._biases:
            return gpu.gated_linear(x, self._weights)
        return gpu.swiglu(*self(x))

    def added_to(self, residual: Tensor | None, x: Tensor) -> Tensor:
        """The residual plus one projection."""
        if self._fuses(x) and len(x) <= gpu.MAX_LINEAR_ROWS:
            return gpu.linear(x, self._weights, self._biases, residual)
        return self(x)[0] if residual is None else residual + self(x)[0]
