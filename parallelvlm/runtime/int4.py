"""A 4-bit copy of a language model's layers and head, to draft with. It shares the embedding and the norms."""

import math
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from parallelvlm.kernels.cpu import CpuBackend
from parallelvlm.kernels.cpu.int8 import Int8Backend
from parallelvlm.runtime.backends.cpu import PackedStack, integer_backend
from parallelvlm.runtime.packing import is_plain, is_plain_linear
from parallelvlm.runtime.placement import free_bytes
from parallelvlm.runtime.specs import GatedDelta, LayerSpec
from parallelvlm.runtime.stack import TextStack

SIZES = {16: 5 / 16, 8: 9 / 16, 4: 1.0}  # at most, of the target's weights, by the bits that those have
HOST_SHARE = 1 / 2  # of the free memory, for the copy and the requests together; other programs need some too
CARD_HEADROOM = 1 << 30  # bytes, for the vision tower and for CUDA's own needs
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
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._padding = -linear.in_features % INPUT_MULTIPLE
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


def _rounded_layer(layer: LayerSpec) -> LayerSpec:
    """The projections to strengths and time steps are left exact: they are tiny, and a state keeps their errors."""
    exact = (layer.mixer.strength, layer.mixer.time_step) if isinstance(layer.mixer, GatedDelta) else ()
    return layer.with_projections(lambda linear: linear if linear in exact else Int4Linear(linear))


def _from_modules(source: TextStack) -> Making:
    spec, layers = source.spec, []
    head = Int4Linear(spec.head)  # first, since it takes the most memory on the way
    for layer in spec.layers:
        layers.append(_rounded_layer(layer))
        yield
    return type(source)(replace(spec, layers=layers, head=head))


class Int4Copy:
    """It costs nothing until `advance` is called, and is then made a layer at a time.

    Unless it `is_pinned`, it is dropped when the requests that run on its model need the room.
    """

    def __init__(self, source: TextStack) -> None:
        self._source, self.size = source, SIZES[source.weight_bits]
        self.stack: TextStack | None = None  # once it is whole
        self._making: Making | None = None
        self._lock = threading.Lock()
        self.is_pinned = False
        self._reserved: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # bytes, by engine

    @property
    def spare_bytes(self) -> float:
        """What dropping it would free."""
        return self.stack.nbytes if self.stack and not self.is_pinned else 0

    def _room(self) -> float:
        free = free_bytes(device := self._source.device)
        usable = HOST_SHARE * free if device.type == "cpu" else free - CARD_HEADROOM
        return usable - sum(self._reserved.copy().values())

    @property
    def fits(self) -> bool:
        """Beside the requests that are running."""
        return bool(self.stack or self._making) or self.size * self._source.nbytes <= self._room()

    def reserve(self, engine: object, nbytes: float) -> None:
        """That engine's running requests may yet take this much."""
        has_grown, self._reserved[engine] = nbytes > self._reserved.get(engine, 0), nbytes
        if has_grown and not self.is_pinned:
            with self._lock:
                if (self.stack or self._making) and self._room() < 0:
                    self.stack = self._making = None
                    vars(self).pop("_backend", None)  # it holds the end of the memory

    @property
    def is_packed(self) -> bool:
        return isinstance(self._source, PackedStack)

    @cached_property
    def _backend(self) -> Int8Backend | None:
        with suppress(OSError):  # if no layer could be packed
            return integer_backend(CpuBackend(self._source.backend))
        return None

    @cached_property
    def obstacle(self) -> str | None:
        """Why this model can have no such copy."""
        source, device = self._source, self._source.device
        if isinstance(source, PackedStack):
            is_usual = source.is_all_packed
        else:
            layers = source.spec.layers
            linears = [source.head, *(linear for layer in layers for linear in layer.projections)]
            is_usual = all(is_plain_linear(linear, device.type) for linear in linears)
            is_usual &= all(layer.is_stock and is_plain(layer.mlp.module) for layer in layers)
        if not (is_usual and source.is_whole):
            return "some of its layers are another library's, adapted, hooked, or spread over several devices"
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
        if isinstance(self._source, PackedStack) and self._backend:
            return self._source.rounded(self._backend, 4)
        return _from_modules(self._source)
