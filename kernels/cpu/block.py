"""block.h's side of a block drafter's layer."""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from parallelvlm.kernels.cpu import library
from parallelvlm.kernels.cpu.backend import CpuBackend, address, floats
from parallelvlm.kernels.cpu.matrix import PackedMatrix


class BlockKernel:
    """A `FusedLayer`'s kernel. `convolutions` are none, or attention's and the MLP's: a projection and a base each."""

    def __init__(
        self,
        backend: CpuBackend,
        convolutions: Sequence[tuple[PackedMatrix, Tensor]],
        causal: bool,
        window: int,
        window_from_anchor: bool,
    ) -> None:
        """A `window` of 0 is the whole context."""
        if window < 0:
            raise ValueError(f"a window cannot have {window} rows")
        self._library = backend.library
        self._parts = library.BlockParts(causal=causal, window=window, window_from_anchor=window_from_anchor)
        self._kept = [(projection, floats(base)) for projection, base in convolutions]
        for name, (projection, base) in zip(("attention", "mlp"), self._kept, strict=False):
            (sides, taps, width), offsets = base.shape, projection.outputs
            if (sides, width) != (2, projection.inputs) or offsets % (2 * taps) or width % (offsets // (2 * taps)):
                raise ValueError(f"{offsets} offsets do not fit a convolution of {tuple(base.shape)}")
            setattr(self._parts, name, library.Convolution(ctypes.pointer(projection.struct), address(base)))
            self._parts.taps, self._parts.group = taps, base.numel() // offsets

    def __call__(self, layer: library.Layer, rows: library.Rows, threads: int) -> None:
        self._library.pvlm_block_layer(self._parts, layer, rows, threads)
