"""The layer stack on the CPU kernels."""

import copy
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallelvlm.kernels.cpu import CpuBackend, FusedLayer, PackedMatrix, Routing
from parallelvlm.kernels.cpu.delta import DeltaKernel, DeltaPass, ScanRows
from parallelvlm.kernels.cpu.int8 import Int8Backend, RoundedMatrix
from parallelvlm.kernels.plan import MAX_ROWS
from parallelvlm.runtime.backends.reference import DeltaMixer, ReferenceLayer
from parallelvlm.runtime.packing import PackedLinear, Packer, is_plain, is_plain_linear, is_plain_weight
from parallelvlm.runtime.quantized import QuantizedExperts, QuantizedLinear, is_edge
from parallelvlm.runtime.recurrence import Recurrence
from parallelvlm.runtime.rows import Rows
from parallelvlm.runtime.specs import Attention, DecoderSpec, Experts, GatedMlp, LayerSpec
from parallelvlm.runtime.stack import TextStack
from parallelvlm.runtime.state import Segment


def integer_backend(exact: CpuBackend) -> Int8Backend | None:
    """None if this CPU has no dot-product instructions."""
    with suppress(OSError):
        return Int8Backend(exact)
    return None


def _is_packable(spec: LayerSpec) -> bool:
    return spec.is_stock and is_plain(spec.mlp.module) and all(map(is_plain_linear, spec.projections))


def _mlp_fits(spec: GatedMlp | Experts) -> bool:
    if isinstance(spec, GatedMlp):
        return spec.is_swiglu and all(map(is_plain_linear, spec.projections))
    parts = {part for part in spec.module.modules() if list(part.parameters(recurse=False))}
    is_quantized = isinstance(spec.routed, QuantizedExperts)
    routed = spec.routed.matrices if is_quantized else [spec.routed]
    return (
        spec.is_swiglu
        and parts == {spec.router, *routed, *spec.projections, *(spec.shared.projections if spec.shared else ())}
        and all(map(is_plain, spec.module.modules()))
        and (is_quantized or len(list(spec.routed.parameters())) == 2)  # another library's have scales too
        and all(map(is_plain_weight, spec.module.parameters()))
        and (not spec.shared or _mlp_fits(spec.shared))
    )


def _pack_mlp(spec: GatedMlp, packer: Packer, at_edge: bool) -> list[PackedMatrix]:
    gate_up = packer.pack_projection(spec.gate, spec.up, gated=True)
    return [gate_up, packer.pack_projection(spec.down, is_sensitive=at_edge)]


def _pack_experts(spec: Experts, packer: Packer, at_edge: bool) -> tuple[list[PackedMatrix], Routing]:
    matrices = packer.pack_experts(spec.routed)
    scorers: list[nn.Module] = [spec.router]
    if spec.shared:
        matrices += _pack_mlp(spec.shared, packer, at_edge)
        scorers.append(spec.shared_gate)
    return matrices, Routing(packer.pack(*scorers), spec.count, spec.chosen)


def _unwritten(like: Recurrence) -> Recurrence:
    return Recurrence(torch.empty_like(like.matrix), torch.empty_like(like.history))


class Projections(NamedTuple):
    """A `Trace` that runs the accepted rows through the kernel again, so that they get the same bits."""

    kernel: DeltaKernel
    saves: dict[int, Recurrence]  # by row, the states that the pass has written already
    rows: Sequence[Tensor] = ()  # both projections, unless only the saves can be asked for

    def after(self, before: Recurrence, path: Sequence[int]) -> Recurrence:
        if path[-1] in self.saves:
            return self.saves[path[-1]]
        taken: slice | Tensor = slice(len(path)) if path[-1] == len(path) - 1 else torch.tensor(path)
        after, (projected, scalars) = _unwritten(before), self.rows
        self.kernel.replay(before, projected[taken], scalars[taken], after)
        return after


def _is_all_or_nothing(rows: int, mask: Tensor | None) -> bool:
    return rows == 1 or (mask is None and rows > MAX_ROWS)


def _scan_rows(segment: Segment, index: int) -> ScanRows:
    """The kernel writes the states that are sure to be wanted as it passes them."""
    scan, span = segment.scans[index], segment.span
    before = scan.accept()
    counts = [*scan.marks_within(span.rows), span.rows] if _is_all_or_nothing(span.rows, span.mask) else []
    return ScanRows(span.rows, span.mask, before, {count - 1: _unwritten(before) for count in counts})


def _record(kernel: DeltaKernel, done: DeltaPass, segments: Sequence[Segment], index: int) -> None:
    first = 0
    for segment, scan in zip(segments, done.scans, strict=True):
        own = slice(first, first := first + scan.rows)
        saves = {row: Recurrence(*state) for row, state in scan.saves.items()}
        rows = () if saves else (done.projected[own], done.scalars[own])
        segment.scans[index].record(Projections(kernel, saves, rows), scan.rows)


class PackedLayer(ReferenceLayer):
    """A whole layer as one call, over packed weights. It overwrites `hidden`."""

    def __init__(self, spec: LayerSpec, packer: Packer, at_edge: bool = False) -> None:
        super().__init__(spec)
        self._int8 = packer.int8.library.pvlm_prefill_layer if packer.int8 else None
        mixer, settings = spec.mixer, dict[str, Any]()
        if isinstance(mixer, Attention):
            matrices = [
                packer.pack_projection(mixer.query, mixer.key, mixer.value),
                packer.pack_projection(mixer.output),
            ]
            settings |= {"head_size": mixer.head_size, "scale": mixer.scale, "is_gated": mixer.is_gated}
        else:
            matrices = [packer.pack_projection(mixer.qkv, mixer.gate), packer.pack_projection(mixer.output)]
            settings["delta"] = self._delta_kernel(packer)
        if isinstance(spec.mlp, Experts):
            mlp, settings["routing"] = _pack_experts(spec.mlp, packer, at_edge)
        else:
            mlp = _pack_mlp(spec.mlp, packer, at_edge)
        gains = [norm.gain for norm in spec.norms[: None if self.attention else 2]]
        self._fused = FusedLayer(packer.backend, matrices + mlp, gains, epsilon=spec.mixer_norm.epsilon, **settings)
        if packer.bits == 4 and (integers := integer_backend(packer.backend)):
            self._fused = self._fused.with_matrices(self._fused.matrices, integers.library.pvlm_int4_layer)

    def _delta_kernel(self, packer: Packer) -> DeltaKernel:
        assert isinstance(self.mixer, DeltaMixer)
        mixer, spec = self.mixer, self.mixer.spec
        scalars = packer.pack(spec.strength, spec.time_step)
        weights = (mixer.taps, mixer.rates, mixer.biases, spec.gated_norm.gain)
        return DeltaKernel(packer.backend, spec.shape, scalars, weights, spec.gated_norm.epsilon)

    @staticmethod
    def fits(spec: LayerSpec, backend: CpuBackend) -> bool:
        mixer = spec.mixer
        mixer_fits = (
            backend.fits_head(mixer.head_size) if isinstance(mixer, Attention) else DeltaKernel.fits(mixer.shape)
        )
        return _is_packable(spec) and mixer_fits and _mlp_fits(spec.mlp)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._fused.matrices)

    @property
    def routed_bytes(self) -> int:
        count = self.spec.mlp.count if isinstance(self.spec.mlp, Experts) else 0
        return sum(matrix.nbytes for matrix in self._fused.matrices[2 : 2 + 2 * count])

    def mask_bytes(self, dtype: torch.dtype) -> int:
        return 0

    def rounded(self, backend: Int8Backend, bits: int) -> "PackedLayer":
        matrices = [RoundedMatrix(backend, matrix, bits) for matrix in self._fused.matrices]
        twin = copy.copy(self)
        vars(twin).pop("step_bytes", None)
        twin._fused, twin._int8 = self._fused.with_matrices(matrices, matrices[0].layer_kernel), None
        return twin

    def _project_queries(self, normed: Tensor) -> Tensor:
        assert self.attention
        projected: Tensor = self._fused.matrices[0](normed)
        return projected[..., : self.attention.spec.query.out_features]

    def __call__(self, hidden: Tensor, rows: Rows, index: int, normed: Tensor | None = None) -> Tensor:
        delta = self._fused.delta
        scans = delta.begin([_scan_rows(segment, index) for segment in rows.segments]) if delta else None
        self._fused(hidden, rows.cpu_plan, index, self._int8 if rows.rounded else None, scans, normed)
        if delta and scans:
            _record(delta, scans, rows.segments, index)
        return hidden


def build_layer(spec: LayerSpec, packer: Packer, at_edge: bool = False) -> ReferenceLayer:
    """A layer that the kernel cannot take runs its reference around packed products."""
    if PackedLayer.fits(spec, packer.backend):
        return PackedLayer(spec, packer, at_edge)
    if _is_packable(spec):
        spec = spec.with_projections(lambda linear: PackedLinear(packer.pack_projection(linear)))
        return ReferenceLayer(spec)

    def around_packed(module: Any) -> Any:
        """A LoRA runs as itself, but the quantised layer under it need not. A variant such as DoRA reads its weight."""
        if type(module) is QuantizedLinear:
            return PackedLinear(packer.pack_projection(module))
        if getattr(module, "lora_variant", None) == {} and type(module.base_layer) is QuantizedLinear:
            module.base_layer = around_packed(module.base_layer)  # only a model that we loaded has such layers
        return module

    is_quantized = any(isinstance(part, QuantizedLinear) for part in spec.module.modules())
    return ReferenceLayer(spec.with_projections(around_packed) if is_quantized else spec)


class PackedStack(TextStack):
    def __init__(self, spec: DecoderSpec, packer: Packer) -> None:
        packable = [_is_packable(layer) for layer in spec.layers]
        # The head is the largest matrix. Packed first, it is held twice only while the layers are still on the disk.
        head = packer.pack_head(spec.head, spec.embedding) if is_plain_linear(spec.head) else spec.head
        edges = {id(layer) for index, layer in enumerate(spec.layers) if is_edge(index, len(spec.layers))}
        super().__init__(spec, lambda layer: build_layer(layer, packer, id(layer) in edges), torch.float32)
        self.head: Any = head
        self.is_all_packed = all(packable) and self.head is not spec.head
        self.rounds_prefill = bool(packer.int8)
        self.weight_bits = min(self.weight_bits, packer.bits or 16)
        self.backend = packer.backend.instruction_set if any(packable) else "pytorch"

    def head_rows(self, ids: Tensor) -> Tensor:
        """Exact, even if the head has been rounded."""
        is_freed = isinstance(self.head, PackedMatrix) and not self.head.has_groups
        return self.head.rows(ids) if is_freed else super().head_rows(ids).float()

    def rounded(self, backend: Int8Backend, bits: int) -> Generator[None, None, TextStack]:
        """Makes a copy in 4 or 8 bits, a layer at a time. It shares the embedding, the norms and any routers."""

        def rounded_linear(linear: Any) -> PackedLinear:
            return PackedLinear(RoundedMatrix(backend, linear.matrix, bits))

        twin = copy.copy(self)
        twin.layers, twin.rounds_prefill = [], False
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                twin.layers.append(layer.rounded(backend, bits))
            else:
                twin.layers.append(ReferenceLayer(layer.spec.with_projections(rounded_linear)))
            yield
        twin.head = RoundedMatrix(backend, self.head, bits)
        return twin
