"""delta.h's side of a Gated DeltaNet layer."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallelvlm.kernels.cpu import library
from parallelvlm.kernels.cpu.backend import CpuBackend, address, floats
from parallelvlm.kernels.cpu.matrix import PackedMatrix
from parallelvlm.kernels.cpu.threads import team_size
from parallelvlm.kernels.plan import DeltaShape

MAX_HEAD, HEAD_STEP, MAX_TAPS = 256, 16, 8
State = tuple[Tensor, Tensor]  # the matrix and the history, as in `Recurrence`


class ScanRows(NamedTuple):
    """One request's part of a pass."""

    rows: int
    mask: Tensor | None  # [rows, rows]: each row's path; None for a chain
    before: State
    saves: Mapping[int, State]  # the kernel writes the state after these rows here


class DeltaPass:
    """A layer's scans as the kernel takes them, with the two projections of their rows."""

    def __init__(self, shape: DeltaShape, scans: Sequence[ScanRows], projected: Tensor, scalars: Tensor) -> None:
        self.counts, self.projected, self.scalars = [scan.rows for scan in scans], projected, scalars
        wanted = ((shape.value_heads, shape.key_size, shape.value_size), (shape.taps - 1, shape.channels))

        def addresses(state: State) -> list[int]:
            if (state[0].shape, state[1].shape) != wanted:
                raise ValueError(f"a state of {tuple(state[0].shape)} does not fit the layer")
            return [address(part) or 0 for part in state]

        self._saves = [
            np.array([[range(scan.rows)[row], *addresses(state)] for row, state in scan.saves.items()], np.int64)
            for scan in scans
        ]
        places = [
            [scan.rows, address(scan.mask, torch.bool) or 0, *addresses(scan.before), len(saves), saves.ctypes.data]
            for scan, saves in zip(scans, self._saves, strict=True)
        ]
        self.scans, self._table = scans, np.array(places, np.int64)
        self.addresses = (self._table.ctypes.data, address(projected), address(scalars))


class DeltaKernel:
    """`weights` are the taps, rates, biases and norm of `Delta` in delta.h."""

    def __init__(
        self, backend: CpuBackend, shape: DeltaShape, scalars: PackedMatrix, weights: Sequence[Tensor], epsilon: float
    ) -> None:
        self._library, self._shape, self._weights = backend.library, shape, list(map(floats, weights))
        self.scalars = scalars
        self.struct = library.Delta(ctypes.pointer(scalars.struct), *map(address, self._weights), *shape, epsilon)

    @staticmethod
    def fits(shape: DeltaShape) -> bool:
        has_usual_heads = all(size % HEAD_STEP == 0 and size <= MAX_HEAD for size in (shape.key_size, shape.value_size))
        return has_usual_heads and shape.value_heads % shape.key_heads == 0 and shape.taps <= MAX_TAPS

    def begin(self, scans: Sequence[ScanRows]) -> DeltaPass:
        """Starts a pass for a `FusedLayer`, which fills in the projections."""
        shape, rows = self._shape, sum(scan.rows for scan in scans)
        widths = (shape.channels + shape.value_heads * shape.value_size, 2 * shape.value_heads)
        return DeltaPass(shape, scans, *(self._weights[0].new_empty(rows, width) for width in widths))

    def replay(self, before: State, projected: Tensor, scalars: Tensor, after: State) -> None:
        """Writes the state after a chain of rows, from the projections that a pass made of them."""
        rows = len(projected)
        chain = DeltaPass(self._shape, [ScanRows(rows, None, before, {rows - 1: after})], projected, scalars)
        scans, *projections = chain.addresses
        self._library.pvlm_gated_delta(
            library.DeltaJob(ctypes.pointer(self.struct), scans, 1, *projections), team_size()
        )
