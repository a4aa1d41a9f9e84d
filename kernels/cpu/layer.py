"""layer.h's side of a decoder layer, and of a pass."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallelvlm.kernels.cpu import library
from parallelvlm.kernels.cpu.backend import CpuBackend, address, floats
from parallelvlm.kernels.cpu.delta import DeltaKernel, DeltaPass
from parallelvlm.kernels.cpu.matrix import PackedMatrix
from parallelvlm.kernels.cpu.threads import team_size
from parallelvlm.kernels.plan import RowSpan

Kernel = Callable[..., object]


class PassPlan:
    """A pass as layer.h takes it, made once for all layers. `caches` is [spans][layers] of `plan.describe_cache`."""

    def __init__(
        self, cos: Tensor, sin: Tensor, spans: Sequence[RowSpan], caches: Sequence[Sequence[list[int]]]
    ) -> None:
        self.rows, self.turned = cos.shape
        self.counts = [span.rows for span in spans]
        if sin.shape != cos.shape or sum(self.counts) != self.rows or not all(map(_is_sound, spans)):
            raise ValueError(f"the spans do not fit {self.rows} rows and their caches")
        self._kept = (cos, sin, spans)  # alive for as long as their addresses are in use
        places = list(map(_as_struct, spans))
        self._spans, self._caches = np.array(places, np.int64), np.array(caches, np.int64).swapaxes(0, 1).copy()
        self._common = (address(cos), address(sin), self.turned, self.rows, len(spans), self._spans.ctypes.data)
        self._first_cache: int = self._caches.ctypes.data

    def for_layer(self, index: int, hidden: Tensor) -> library.Rows:
        caches = self._first_cache + range(len(self._caches))[index] * self._caches.strides[0]
        return library.Rows(address(hidden), *self._common, caches)


def _as_struct(span: RowSpan) -> list[int]:
    pointers = (address(span.slots, torch.int64) or 0, address(span.mask, torch.bool) or 0)
    return [span.rows, span.start, span.shared, span.context, span.rows, *pointers]


def _is_sound(span: RowSpan) -> bool:
    return (
        (span.mask is None or span.mask.shape == (span.rows, span.rows))
        and span.rows > 0
        and 0 <= span.context <= span.start >= span.shared
    )


class Routing(NamedTuple):
    router: PackedMatrix  # a score for each routed expert, and then one for a shared expert if there is one
    routed: int
    chosen: int


class FusedLayer:
    """A decoder layer. `matrices` and `norms` are in the order of `Layer` in layer.h.

    With a `routing`, the last two matrices come once for each expert. With a `delta`, there is no attention.
    """

    def __init__(
        self,
        backend: CpuBackend,
        matrices: Sequence[PackedMatrix],
        norms: Sequence[Tensor],
        *,
        epsilon: float,
        head_size: int = 0,
        scale: float = 1.0,
        is_gated: bool = False,
        delta: DeltaKernel | None = None,
        routing: Routing | None = None,
    ) -> None:
        self._kernel: Kernel = backend.library.pvlm_decoder_layer
        self._norms, self._routing, self.delta = list(map(floats, norms)), routing, delta
        layer = self._struct = library.Layer(None, None, None, None, *map(address, self._norms), epsilon=epsilon)
        if delta:
            layer.delta = ctypes.pointer(delta.struct)
        else:
            qkv, output = matrices[:2]
            layer.head_size, layer.scale, layer.gated = head_size, scale, is_gated
            layer.heads = output.inputs // head_size
            layer.key_heads = (qkv.outputs // head_size - layer.heads * (1 + is_gated)) // 2
        if routing:
            if len(matrices) != 2 + 2 * routing.router.outputs or not 0 < routing.chosen <= routing.routed:
                raise ValueError(f"{len(matrices)} matrices do not fit a router of {routing.router.outputs} experts")
            layer.routing = library.Routing(ctypes.pointer(routing.router.struct), routing.routed, routing.chosen)
        self._use(matrices)

    def _use(self, matrices: Sequence[Any]) -> None:
        self.matrices, layer = matrices, self._struct
        groups = (matrices[:1], matrices[1:2], matrices[2::2], matrices[3::2])
        arrays = [(library.Matrix * len(group))(*(matrix.struct for matrix in group)) for group in groups]
        layer.qkv, layer.output, layer.gate_up, layer.down = arrays

    def with_matrices(self, matrices: Sequence[Any], kernel: Kernel) -> "FusedLayer":
        """The same layer over matrices of the same shapes in another format, which `kernel` reads."""
        twin = copy.copy(self)
        twin._kernel, twin._struct = kernel, library.Layer.from_buffer_copy(self._struct)
        twin._use(matrices)
        return twin

    def __call__(
        self,
        hidden: Tensor,
        plan: PassPlan,
        index: int,
        kernel: Kernel | None = None,
        scans: DeltaPass | None = None,
        normed: Tensor | None = None,
    ) -> None:
        """Updates `hidden` in place, and writes its keys and values to the caches of the layer at `index`.

        `kernel` replaces the float32 one. The 8-bit prefill's takes one span, with no prefix, slots or mask.
        A recurrent layer takes `scans` in place of the caches. Attention reads `normed`, if given, and not `hidden`.
        """
        fits_mixer = scans and scans.counts == plan.counts if self.delta else plan.turned <= self._struct.head_size
        mixer_input = hidden if normed is None or self.delta else normed
        shapes = (plan.rows, self.matrices[0].inputs), (plan.rows, self.matrices[1].outputs)
        if (mixer_input.shape, hidden.shape) != shapes or not fits_mixer:
            raise ValueError(f"{tuple(hidden.shape)} rows do not fit the layer or the plan")
        rows = plan.for_layer(index, hidden)
        rows.normed = address(normed)
        if scans:
            rows.scans, rows.projected, rows.scalars = scans.addresses
        (kernel or self._kernel)(self._struct, rows, team_size())
