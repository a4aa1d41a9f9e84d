"""A Gated DeltaNet layer on the Triton kernels, and the traces from which its accepted rows are committed."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.kernels import gpu
from parallelvlm.kernels.plan import MAX_ROWS, RowSpan, describe_pass
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends.reference import DeltaMixer
from parallelvlm.runtime.backends.triton_fla import ChainKernel, chain_kernel
from parallelvlm.runtime.backends.triton_products import Products
from parallelvlm.runtime.recurrence import Recurrence, Scan
from parallelvlm.runtime.rows import Rows
from parallelvlm.runtime.specs import GatedDelta
from parallelvlm.runtime.state import Segment


def delta_shape(spec: GatedDelta) -> gpu.DeltaLayout:
    return gpu.DeltaLayout(*spec.shape)


def _addresses(shape: gpu.DeltaLayout, dtype: torch.dtype, states: Sequence[Recurrence]) -> list[tuple[int, int]]:
    """The addresses of each matrix and history. The kernels trust these."""
    matrix_shape, history_shape = (
        (shape.value_heads, shape.key_size, shape.value_size),
        (shape.taps - 1, shape.channels),
    )
    addresses = []
    for matrix, history in states:
        pair = matrix.data_ptr(), history.data_ptr()
        is_dense = matrix.is_contiguous() and history.is_contiguous() and (pair[0] | pair[1]) % 16 == 0
        kind = matrix.shape, matrix.dtype, history.shape, history.dtype
        if not is_dense or kind != (matrix_shape, torch.float32, history_shape, dtype):
            raise ValueError(f"a recurrent state of {kind} does not fit its layer")
        addresses.append(pair)
    return addresses


class PassTrace:
    """One span's rows in a decode pass, in all of a device's recurrent layers. One launch commits a path to them all.

    It owns the memory that the pass writes to. A graph finds that by its address, so nothing is copied afterwards.
    """

    def __init__(self, shape: gpu.DeltaLayout, dtype: torch.dtype, states: Sequence[Recurrence], rows: int) -> None:
        self._shape, self._dtype, self._before = shape, dtype, states
        like = states[0].matrix
        self._records = like.new_empty(len(states), rows, shape.value_heads, shape.tree_record, dtype=torch.float32)
        self._inputs = like.new_empty(len(states), rows, shape.channels, dtype=dtype)
        records, inputs = (range(0, each.nbytes, each.nbytes // len(each)) for each in (self._records, self._inputs))
        first_record, first_input = self._records.data_ptr(), self._inputs.data_ptr()
        self.table = [  # by layer, as in plan.py
            [*state, first_record + own_records, first_input + own_inputs]
            for state, own_records, own_inputs in zip(_addresses(shape, dtype, states), records, inputs, strict=True)
        ]
        self._after: dict[tuple[int, ...], list[Recurrence]] = {}

    def after(self, path: Sequence[int]) -> Sequence[Recurrence]:
        """Each layer's state after a path. They are parts of one new tensor."""
        if (rows := tuple(path)) not in self._after:
            if not all(0 <= row < self._inputs.shape[1] for row in rows):
                raise ValueError(f"the rows {rows} are not all in the pass")
            device = self._inputs.device
            table, kept = (ops.to_device(torch.tensor(part, dtype=torch.long), device) for part in (self.table, rows))
            with torch.cuda.device_of(table):
                matrices, histories = gpu.replay_path(self._shape, table, kept, self._dtype)
            self._after[rows] = list(map(Recurrence, matrices.unbind(), histories.unbind()))
        return self._after[rows]

    def record(self, scans: Sequence[Scan]) -> None:
        """Gives each layer its part, once the pass is queued."""
        rows = self._inputs.shape[1]
        for layer, scan in enumerate(scans):
            scan.record(LayerTrace(self, layer), rows)


class LayerTrace(NamedTuple):
    """A `Trace`. The first layer that is asked for a path replays it for all."""

    whole: PassTrace
    layer: int

    def after(self, before: Recurrence, path: Sequence[int]) -> Recurrence:
        return self.whole.after(path)[self.layer]


class ChainTrace(NamedTuple):
    """A `Trace` of a long chain, which is accepted whole."""

    states: Mapping[int, Recurrence]  # after each marked number of rows, and after all

    def after(self, before: Recurrence, path: Sequence[int]) -> Recurrence:
        return self.states[len(path)]


def long_chain(
    shape: gpu.DeltaLayout,
    projected: Sequence[Tensor],
    weights: Sequence[Tensor],
    before: Recurrence,
    kernel: ChainKernel = gpu.gated_delta_chain,
) -> tuple[Tensor, Recurrence]:
    """The outputs of any number of rows, and the state after them. The arguments are as for `gpu.convolve`."""
    inputs = projected[0]
    records = inputs.new_empty(len(inputs), shape.value_heads, shape.chain_record, dtype=torch.float32)
    table = torch.tensor([[*_addresses(shape, inputs.dtype, [before])[0], records.data_ptr(), 0]])
    plan, table = (ops.to_device(part, inputs.device) for part in (describe_pass([RowSpan(len(inputs), 0)]), table))
    gpu.convolve(shape, projected, weights, plan, table, tree=False)
    out, matrix = kernel(shape, records, before.matrix, inputs.dtype)
    kept = len(before.history)
    return out, Recurrence(matrix, torch.cat([before.history[len(inputs) :], inputs[-kept:]]))


class DeltaKernels:
    def __init__(self, mixer: DeltaMixer, like: Tensor) -> None:
        """`like` has the type and the device of the layer's activations."""
        self._mixer, spec = mixer, mixer.spec
        self.shape = delta_shape(spec)
        self._weights = (mixer.taps.contiguous(), mixer.rates, mixer.biases)
        self._inputs = Products(like.device, spec.qkv, spec.gate, spec.strength, spec.time_step)
        self._output = Products(like.device, spec.output)
        self._chain_kernel = chain_kernel(self.shape, like.device, like.dtype)

    def _gated(self, heads: Tensor, gates: Tensor) -> Tensor:
        norm = self._mixer.spec.gated_norm
        gated = gpu.gated_norm(heads, gates.unflatten(1, heads.shape[1:]), norm.module.weight, norm.epsilon)
        return self._output(gated.flatten(1))[0]

    def _trees(self, projected: Sequence[Tensor], plan: Tensor, states: Tensor) -> Tensor:
        gpu.convolve(self.shape, projected, self._weights, plan, states, tree=True)
        return gpu.gated_delta(self.shape, plan, states, projected[0])

    def _few_rows(self, segment: Segment, scan: Scan, projected: Sequence[Tensor]) -> Tensor:
        inputs = projected[0]
        trace = PassTrace(self.shape, inputs.dtype, [scan.accept()], len(inputs))
        plan, table = describe_pass([segment.span._replace(slots=None)]), torch.tensor(trace.table)
        heads = self._trees(projected, ops.to_device(plan, inputs.device), ops.to_device(table, inputs.device))
        trace.record([scan])
        return heads

    def _many_rows(self, scan: Scan, projected: Sequence[Tensor]) -> Tensor:
        """It stops at each mark, to keep the state there."""
        rows, state = len(projected[0]), scan.accept()
        heads, states = [], {}
        for start, stop in pairwise(sorted({0, *scan.marks_within(rows), rows})):
            own = [part[start:stop] for part in projected]
            out, state = long_chain(self.shape, own, self._weights, state, self._chain_kernel)
            heads.append(out)
            states[stop] = state
        scan.record(ChainTrace(states), rows)
        return ops.joined(heads)

    def __call__(self, x: Tensor, rows: Rows, index: int) -> Tensor:
        """A pass of any length, such as a prefill."""
        if any(segment.span.rows > MAX_ROWS and segment.span.mask is not None for segment in rows.segments):
            return self._mixer(x[None], rows, index)[0]
        inputs, gates, *scalars = self._inputs(x)
        heads = []
        for segment, *own in rows.by_segment(inputs, *scalars):
            scan, is_long = segment.scans[index], segment.span.rows > MAX_ROWS
            heads.append(self._many_rows(scan, own) if is_long else self._few_rows(segment, scan, own))
        return self._gated(ops.joined(heads), gates)

    def step(self, x: Tensor, plan: Tensor, states: Tensor) -> Tensor:
        inputs, gates, *scalars = self._inputs(x)
        return self._gated(self._trees([inputs, *scalars], plan, states), gates)
