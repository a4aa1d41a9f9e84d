"""Tensors in, tensors out. The C side trusts its arguments, so they are checked here."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.kernels.cpu.backend import CpuBackend, address, floats, multiply
from parallelvlm.kernels.cpu.int8 import library
from parallelvlm.kernels.cpu.matrix import PackedMatrix
from parallelvlm.kernels.cpu.threads import team_size


class Int8Backend:
    """One build of the 8-bit kernels, beside the float32 kernels that pack for it. Raises OSError if none loads."""

    def __init__(self, exact: CpuBackend, build: str | None = None) -> None:
        self.exact, runnable = exact, library.builds(exact.instruction_set)
        if not runnable:
            raise OSError("this CPU has no dot-product instructions")
        for self.build in [build] if build else runnable:
            with suppress(OSError):  # an older compiler lacks the newest instructions
                self.library = library.load(self.build)
                return
        self.library = library.load(self.build)

    def multiply_in_registers(self, rounds: int) -> int:
        """Runs the CPU at its peak for these products. Returns the number of operations, two for each multiply-add."""
        return 2 * int(self.library.pvlm_multiply_in_registers(rounds, team_size()))


class RoundedMatrix:
    """A packed matrix in 4 or 8 bits, whose inputs are rounded too. A `FusedLayer` runs it on its `layer_kernel`."""

    def __init__(self, backend: Int8Backend, packed: PackedMatrix, bits: int) -> None:
        self._linear = getattr(backend.library, f"pvlm_int{bits}_linear")
        self.layer_kernel = getattr(backend.library, f"pvlm_int{bits}_layer")
        self.inputs, self.outputs, self._kept = packed.inputs, packed.outputs, (packed.bias, packed.order)
        if bits == 4:
            self._grouped = packed.rounded(backend.exact, bits)
            self.nbytes, self.struct = self._grouped.nbytes, self._grouped.struct
            return
        self.nbytes = backend.library.pvlm_int8_bytes(packed.struct)
        self._panels = backend.exact.allocate(self.nbytes)
        self.struct = type(packed.struct).from_buffer_copy(packed.struct)
        self.struct.panels = self._panels.data_ptr()
        backend.library.pvlm_round_to_int8(packed.struct, self.struct, team_size())

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(self._linear, self.struct, x)


class Int8Matrix(RoundedMatrix):
    """Weights as `PackedMatrix` takes them, rotated and rounded to 8 bits."""

    def __init__(
        self, backend: Int8Backend, weights: Sequence[Tensor], biases: Sequence[Tensor | None], gated: bool = False
    ) -> None:
        # The packed weights are only a step on the way, so they get memory of their own, which is freed here.
        super().__init__(backend, PackedMatrix(CpuBackend(backend.exact.instruction_set), weights, biases, gated), 8)


class Norm(NamedTuple):
    gain: Tensor
    bias: Tensor | None  # LayerNorm has one, and RMSNorm has none
    epsilon: float


class EncoderLayer:
    """A vision tower's layer. `matrices` and `norms` are in the order of `Int8Layer` in layer.h."""

    def __init__(
        self, backend: Int8Backend, matrices: Sequence[Int8Matrix], norms: Sequence[Norm], heads: int, scale: float
    ) -> None:
        self._library, self._matrices, self._width = backend.library, matrices, matrices[0].inputs
        self._norms = [[part if part is None else floats(part) for part in norm[:2]] for norm in norms]
        self._struct = library.Int8Layer(
            *(library.Int8Matrix(ctypes.pointer(matrix.struct), matrix.struct.panels) for matrix in matrices),
            *(library.Norm(*map(address, own), norm.epsilon) for own, norm in zip(self._norms, norms, strict=True)),
            *(heads, matrices[1].inputs // heads, scale),
        )

    def __call__(
        self,
        hidden: Tensor,
        rotation: Sequence[Tensor] = (),
        bounds: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> None:
        """Updates `hidden` [rows, width] in place. `rotation` is cos and sin, [rows, head size] each.

        A row attends within its window if there are `bounds` [windows + 1], and else to `slots` or to all rows.
        """
        rows = len(hidden)
        if not (
            rows
            and hidden.shape == (rows, self._width)
            and all(part.shape == (rows, self._struct.head_size) for part in rotation)
            and (
                bounds is None or (slots is None and bounds[0] == 0 and bounds[-1] == rows and bounds.diff().min() > 0)
            )
            and (slots is None or (len(slots) and 0 <= slots.min() <= slots.max() < rows))
        ):
            raise ValueError(f"{tuple(hidden.shape)} rows do not fit the layer, or their angles, windows or mask")
        cos, sin = rotation or (None, None)
        patches = library.Patches(
            *(address(hidden), address(cos), address(sin), rows),
            *(address(bounds, torch.int32), 0 if bounds is None else len(bounds) - 1),
            *(address(slots, torch.int64), rows if slots is None else len(slots)),
        )
        self._library.pvlm_encoder_layer(self._struct, patches, team_size())
