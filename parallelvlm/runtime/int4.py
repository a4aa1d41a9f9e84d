"""A 4-bit copy of a language model's layers and head, to draft with. It shares the embedding and the norms."""

import copy
import math
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix
from parallelvlm.kernels.cpu.int8 import Int8Backend
from parallelvlm.runtime.hooks import is_stock_layer
from parallelvlm.runtime.layers import PackedLayer
from parallelvlm.runtime.packing import is_plain, is_plain_linear
from parallelvlm.runtime.stack import TextStack

SIZE = 5 / 16  # of weights in 16 bits, at most
GROUP, TOP_LEVEL, MIDDLE_LEVEL = 32, 15, 8
INNER_TILES, INPUT_MULTIPLE, OUTPUT_MULTIPLE = 8, 128, 16  # as PyTorch's product wants its weights
ROUNDED_ROWS = 4096  # at a time, since they pass through float32

Making = Generator[None, None, TextStack]


def _rounded(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Levels [outputs, inputs], and for each group its step and the value of its middle level [groups, outputs, 2]."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = ((high - low) / TOP_LEVEL).clamp(min=1e-6).to(dtype)
    middle = (low + MIDDLE_LEVEL * step).to(dtype)
    levels = ((groups - middle) / step + MIDDLE_LEVEL).round().clamp(0, TOP_LEVEL)
    return levels.to(torch.uint8).flatten(1), torch.cat([step, middle], 2).transpose(0, 1)


class Int4Linear(nn.Module):
    """An `nn.Linear` on PyTorch's 4-bit product, which on CUDA computes in bfloat16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = linear.weight.detach(), linear.bias
        self.out_features, self._padding = linear.out_features, -linear.in_features % INPUT_MULTIPLE
        dtype = torch.bfloat16 if weight.is_cuda or weight.itemsize == 2 else torch.float32
        padded = (pad(rows, (0, self._padding, 0, -len(rows) % OUTPUT_MULTIPLE)) for rows in weight.split(ROUNDED_ROWS))
        parts = [_rounded(rows, dtype) for rows in padded]
        levels, ranges = torch.cat([own for own, _ in parts]), torch.cat([own for _, own in parts], 1).contiguous()
        if weight.is_cuda:
            levels = torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], INNER_TILES)
        else:
            levels = torch._convert_weight_to_int4pack_for_cpu(levels.int(), INNER_TILES)
        self.levels, self.ranges = (nn.Parameter(part, requires_grad=False) for part in (levels, ranges))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.ranges.dtype)
        rows = pad(rows, (0, self._padding)) if self._padding else rows.contiguous()
        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        out = product(rows, self.levels, GROUP, self.ranges)[:, : self.out_features].to(x.dtype)
        return (out.contiguous() if self.bias is None else out + self.bias).view(*x.shape[:-1], -1)


def _with_children(module: Any, children: dict[str, Any]) -> Any:
    twin = copy.copy(module)
    twin._modules = module._modules | children
    return twin


def _in_four_bits(module: nn.Module) -> Any:
    if isinstance(module, nn.Linear):
        return Int4Linear(module)
    return _with_children(module, {name: _in_four_bits(child) for name, child in module.named_children()})


def _from_modules(kind: type[TextStack], decoder: Any, head: nn.Linear, axes: int) -> Making:
    layers = nn.ModuleList()
    for layer in decoder.layers:
        layers.append(_in_four_bits(layer))
        yield
    return kind(_with_children(decoder, {"layers": layers}), Int4Linear(head), axes)


class Int4Copy:
    """It costs nothing until `advance` is called, and is then made a layer at a time."""

    def __init__(self, source: TextStack, decoder: Any, head: Any, axes: int) -> None:
        self._source, self._decoder, self._head, self._axes = source, decoder, head, axes
        self.stack: TextStack | None = None  # once it is whole
        self._making: Making | None = None
        self._lock = threading.Lock()

    @property
    def is_packed(self) -> bool:
        return isinstance(self._source.head, PackedMatrix)

    @cached_property
    def _backend(self) -> Int8Backend | None:
        with suppress(OSError):
            return Int8Backend(CpuBackend(self._source.backend))
        return None

    @cached_property
    def obstacle(self) -> str | None:
        """Why this model can have no such copy."""
        source, device = self._source, self._source.device
        if self.is_packed or source.backend not in ("pytorch", "triton"):
            is_usual = self.is_packed and all(isinstance(layer, PackedLayer) for layer in source.layers)
        else:
            linears = [self._head, *(part for part in self._decoder.modules() if hasattr(part, "in_features"))]
            is_usual = all(is_plain_linear(linear, device.type) for linear in linears) and all(
                is_stock_layer(layer) and is_plain(layer.mlp) for layer in self._decoder.layers
            )
        if not (is_usual and source.is_whole):
            return "some of its layers are quantised, adapted, hooked, or spread over several devices"
        if self.is_packed and not self._backend:
            return "the integer kernels are not available on this CPU"
        if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)):
            return "PyTorch's 4-bit product needs a CPU, or a card of compute capability 8.0 or more"
        return None

    def advance(self, seconds: float = math.inf) -> None:
        """Makes layers for about this long. After an error, the next call starts again."""
        deadline = time.perf_counter() + seconds
        with self._lock, torch.inference_mode(False), torch.no_grad():
            making, self._making = self._making, None
            while not self.stack:
                making = making or self._start()
                try:
                    next(making)
                except StopIteration as end:
                    self.stack = end.value
                if time.perf_counter() >= deadline:
                    self._making = making
                    return

    def _start(self) -> Making:
        if self.is_packed and self._backend:
            return self._source.rounded(self._backend, 4)
        return _from_modules(type(self._source), self._decoder, self._head, self._axes)
