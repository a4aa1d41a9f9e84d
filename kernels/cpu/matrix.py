"""A weight matrix in the panels of pack.h and groups.h."""

import copy
import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from parallelvlm.kernels.cpu import library
from parallelvlm.kernels.cpu.backend import CpuBackend, address, multiply
from parallelvlm.kernels.cpu.threads import team_size
from parallelvlm.kernels.quantized import QuantizedWeight

FORMATS = (torch.bfloat16, torch.float16, torch.float32)  # numbered as in pack.h
ROUNDED_FORMATS = {8: 3, 4: 4}  # and so are these, by their bits
STORED_FORMATS = {"int8": 5, "int4": 6, "fp8": 7}
GROUP = 32
STORE, GELU_TANH = 0, 2  # as in linear.h
Weight = Tensor | QuantizedWeight


def _span_groups(weight: QuantizedWeight) -> int:
    """How many of the kernels' groups can share a range. It is a power of two, or 0 if not even one group can."""
    if weight.group >= weight.inputs:
        return 1 << (math.ceil(weight.inputs / GROUP) - 1).bit_length()
    return (weight.group & -weight.group) // GROUP


def _spans(weight: QuantizedWeight, range_words: int) -> Tensor:
    """int32 [outputs, spans, words]: each range, and then the levels that it serves."""
    span = _span_groups(weight) * GROUP
    served = torch.arange(0, weight.inputs, span) // weight.group
    span_bytes = span * weight.bits // 8
    levels = pad(weight.levels, (0, len(served) * span_bytes - weight.levels.shape[1])).contiguous().view(torch.int32)
    ranges = pad(weight.scales.float().view(torch.int32)[:, served, None], (0, range_words - 1))
    if weight.zeros is not None:
        ranges[..., -1] |= weight.zeros[:, served]
    return torch.cat([ranges, levels.unflatten(1, (len(served), -1))], 2)


def _leaves_room_for_zeros(weight: QuantizedWeight) -> bool:
    return weight.zeros is None or not (weight.scales.float().view(torch.int32) & 255).any()


class PackedMatrix:
    """Weights [outputs, inputs], stacked, in the narrowest format that changes none of their values.

    With `gated`, the two weights are a gate and an up projection, and the product is their SwiGLU.
    """

    def __init__(
        self, backend: CpuBackend, weights: Sequence[Weight], biases: Sequence[Tensor | None], gated: bool = False
    ) -> None:
        self._library, self._lanes = backend.library, backend.lanes
        self.inputs = weights[0].shape[1]
        self.outputs = len(weights[0]) if gated else sum(map(len, weights))
        self.struct = library.Matrix(outputs=self.outputs, inputs=self.inputs, gated=gated)
        self.bias: Tensor | None = None
        self.order: Tensor | None = None
        if any(bias is not None for bias in biases):
            pairs = zip(weights, biases, strict=True)
            self.bias = self._in_panel_order(
                [(torch.zeros(len(w)) if b is None else b.detach()).float() for w, b in pairs]
            )
            self.struct.bias = address(self.bias)

        quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        if quantized and _span_groups(quantized[0]) and all(map(quantized[0].is_like, weights)):
            self._pack_levels(backend, quantized)
        else:
            self._pack_floats(backend, [each if isinstance(each, Tensor) else each.dequantized() for each in weights])

    def _in_panel_order(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins the weights' entries along their first axis, which has one for each output."""

        def padded(part: Tensor, multiple: int) -> Tensor:
            return torch.cat([part, part.new_zeros(-len(part) % multiple, *part.shape[1:])])

        if self.struct.gated:
            halves = [padded(part, self._lanes).unflatten(0, (-1, self._lanes)) for part in parts]
            return torch.stack(halves, 1).flatten(0, 2)
        return padded(torch.cat(list(parts)), 2 * self._lanes)

    def _allocate(self, backend: CpuBackend, number: int, bits: int) -> None:
        self.struct.format, self.bits = number, bits
        self._panels = backend.allocate(self._library.pvlm_packed_bytes(self.struct))
        self.struct.panels = self._panels.data_ptr()

    def _pack_floats(self, backend: CpuBackend, weights: Sequence[Tensor]) -> None:
        types = {weight.dtype for weight in weights}
        source = types.pop() if len(types) == 1 and types <= set(FORMATS) else torch.float32
        weights = [weight.detach().to(source).contiguous() for weight in weights]
        number = self._narrowest_format(weights) if source == torch.float32 else FORMATS.index(source)
        self._allocate(backend, number, 8 * FORMATS[number].itemsize)
        rows = self._in_panel_order([w.data_ptr() + w.itemsize * self.inputs * torch.arange(len(w)) for w in weights])
        self._library.pvlm_pack(self.struct, address(rows, torch.int64), FORMATS.index(source), team_size())

    def _pack_levels(self, backend: CpuBackend, weights: Sequence[QuantizedWeight]) -> None:
        first, struct, panel = weights[0], self.struct, 2 * self._lanes
        if first.order is not None:
            self.order = first.order.clone()
            struct.order = address(self.order, torch.int32)
        struct.span_shift = _span_groups(first).bit_length() - 1
        struct.range_words = 1 if all(map(_leaves_room_for_zeros, weights)) else 2
        self._allocate(backend, STORED_FORMATS[first.kind], first.bits)
        words = self._in_panel_order([_spans(weight, struct.range_words).flatten(1) for weight in weights])
        panels = self._panels[: self._library.pvlm_packed_bytes(struct)].view(torch.int32)
        panels = panels.view(len(words) // panel, -1, panel)
        panels.copy_(words[:, : panels.shape[1]].unflatten(0, (-1, panel)).mT)  # the last span may be shorter

    def _narrowest_format(self, weights: Sequence[Tensor]) -> int:
        for number in range(len(FORMATS) - 1):  # the first is the quickest to check, and the usual one
            exact = ctypes.c_int(1 << number)
            for weight in weights:
                self._library.pvlm_check_formats(address(weight), weight.numel(), exact, team_size())
            if exact.value:
                return number
        return len(FORMATS) - 1

    @property
    def nbytes(self) -> int:
        return len(self._panels)

    @property
    def has_groups(self) -> bool:
        return self.bits <= 8

    def rounded(self, backend: CpuBackend, bits: int) -> "PackedMatrix":
        """A copy in 4 or 8 bits, in `backend`'s memory.

        Its products still take float32, and `rows` cannot read it back.
        """
        if self.struct.format == ROUNDED_FORMATS[bits]:
            return self
        other = copy.copy(self)
        other.struct = library.Matrix.from_buffer_copy(self.struct)
        other._allocate(backend, ROUNDED_FORMATS[bits], bits)
        self._library.pvlm_round(self.struct, other.struct, team_size())
        return other

    def part(self, outputs: range) -> "PackedMatrix":
        """Some outputs of a matrix with no gate and no bias, in the same memory. They must start a panel."""
        starts_panel = outputs.start % (2 * self._lanes) == 0
        if self.struct.gated or self.bias is not None or not starts_panel or outputs.stop > self.outputs:
            raise ValueError(f"the matrix cannot be cut to the outputs {outputs}")
        before, part = library.Matrix.from_buffer_copy(self.struct), copy.copy(self)
        part.struct = library.Matrix.from_buffer_copy(self.struct)
        before.outputs = outputs.start
        part.outputs = part.struct.outputs = len(outputs)
        start, size = map(self._library.pvlm_packed_bytes, (before, part.struct))
        part._panels = self._panels[start : start + size]
        part.struct.panels = part._panels.data_ptr()
        return part

    def rows(self, outputs: Tensor) -> Tensor:
        """The weights of these outputs, [outputs, inputs], read back from an ungated matrix."""
        if self.has_groups:
            raise ValueError("a quantised matrix cannot be read back")
        lanes, dtype = self._lanes, FORMATS[self.struct.format]
        panels = self._panels.view(dtype)[: self._library.pvlm_packed_bytes(self.struct) // dtype.itemsize]
        panel, column = outputs // (2 * lanes), outputs % (2 * lanes)
        if dtype == torch.bfloat16:
            column = column % lanes * 2 + column // lanes
        return panels.view(-(-self.outputs // (2 * lanes)), -1, 2 * lanes)[panel, : self.inputs, column].float()

    def __call__(self, x: Tensor, gelu_tanh: bool = False) -> Tensor:
        return multiply(self._library.pvlm_linear, self.struct, x, GELU_TANH if gelu_tanh else STORE)
