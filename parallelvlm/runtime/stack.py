"""The language model's layer loop. It keeps no state: that is the `SequenceState`'s."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from parallelvlm.runtime import ops
from parallelvlm.runtime.backends.reference import DeltaMixer, ReferenceLayer
from parallelvlm.runtime.memory import Need, peak_bytes
from parallelvlm.runtime.placement import device_of, free_bytes, is_resident, whole_weight
from parallelvlm.runtime.prompt import Prompt
from parallelvlm.runtime.quantized import QuantizedMatrix
from parallelvlm.runtime.rows import Rows
from parallelvlm.runtime.specs import DecoderSpec, Experts, GatedDelta, LayerSpec
from parallelvlm.runtime.state import MOST_CHECKPOINTS, KeepPath, Segment, SequenceState, Snapshot, keep_path

# Called with a layer's index and its output [rows, width]. The next layer may overwrite that: copy what you keep.
Tap = Callable[[int, Tensor], None]
Ids = Sequence[int] | Tensor
Result = TypeVar("Result")
# Long work that can be put aside between its chunks. After each it yields how many layers are done.
Chunks = Generator[int, None, Tensor]
CHUNK_ROWS = {"cpu": 1024, "other": 4096}  # a layer takes a longer prompt in parts, which bounds its activations
STATE_COPIES = 2  # of a prompt's hidden states in a prefill: the embeddings and the residual stream
CHUNK_STATES, CHUNK_INNER_STATES = 6, 3  # a layer holds this many for a chunk, at the model's width and at its MLP's
CHOICE_STATES = 3  # and this many at the model's width for each expert that a row chose
VALUE_STATES = 6  # a recurrent layer holds this many at its values' width, in float32
MOST_ROWS = 2**31  # more than any prompt has
EXACT_OPENING_ROWS = 16  # every later row attends heavily to a prompt's first few, so those are never rounded


def run_to_end(work: Generator[Any, None, Result], between: Callable[[], object] = lambda: None) -> Result:
    """Runs all the chunks of some work. `between` may stop it by raising."""
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as end:
                result: Result = end.value
                return result
            between()


def _parts(count: int, rounded: range, longest: int, cuts: Sequence[int] = ()) -> list[tuple[range, bool]]:
    """Even runs of at most `longest` rows, each with whether it is among the `rounded`."""
    parts = []
    bounds = sorted({0, rounded.start, *(cut for cut in cuts if cut in rounded), rounded.stop, count})
    for rows in (range(*pair) for pair in pairwise(bounds)):
        number = -(-len(rows) // longest)
        edges = [rows.start + len(rows) * index // number for index in range(number + 1)]
        parts += [(range(*pair), rows.start in rounded) for pair in pairwise(edges)]
    return parts


def _row_bytes(buffer: Tensor) -> int:
    return 2 * buffer.shape[1] * buffer.shape[3] * buffer.itemsize


class Recorder:
    """A tap that keeps the outputs of some layers."""

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers = layers
        self._outputs: dict[int, Tensor] = {}

    def __call__(self, layer: int, hidden: Tensor) -> None:
        if layer in self.layers:
            self._outputs[layer] = hidden.clone()

    def states(self, layers: Sequence[int] = ()) -> Tensor:
        """[rows, layers * width] from the last pass, of these layers or else of all that it keeps."""
        outputs = [self._outputs[layer] for layer in layers or self.layers]
        return torch.cat([output.to(outputs[0].device) for output in outputs], 1)


class TextStack:
    """On the reference layers, unless a back end gives it others to `build`."""

    backend = "pytorch"
    queues = False  # whether a decode pass is best launched on tokens that the host has not read
    rounds_prefill = False  # whether the rows of a video run in 8 bits

    def __init__(
        self,
        spec: DecoderSpec,
        build: Callable[[LayerSpec], ReferenceLayer] = ReferenceLayer,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.spec = spec
        self.device = device_of(spec.embedding)
        self.dtype = dtype or spec.embedding.weight.dtype  # of the activations
        weights = (*spec.module.parameters(), *spec.head.parameters())
        self.is_whole = all(is_resident(weight) and weight.device == self.device for weight in weights)
        quantized = (part for part in spec.module.modules() if isinstance(part, QuantizedMatrix))
        self.weight_bits = min((part.bits for part in quantized), default=16)  # the fewest that a matrix has
        self.vocabulary: int = spec.head.out_features
        self.width: int = spec.module.config.hidden_size  # an adapted embedding does not say its sizes
        self._embedding_rows: int = spec.module.config.vocab_size
        self.layers = [build(layer) for layer in spec.layers]
        self.head: Any = spec.head
        self._keep_path: KeepPath = keep_path
        self._empty = self._snapshot_of_nothing()

    @torch.inference_mode(False)
    def _snapshot_of_nothing(self) -> Snapshot:
        buffers, recurrences = [], {}
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer
            if isinstance(mixer, DeltaMixer):
                recurrences[index], shape = mixer.initial(self.dtype), (2, 0, 0, 0)
            else:
                shape = (2, mixer.key_heads, 0, mixer.spec.head_size)
            buffers.append(torch.empty(shape, dtype=self.dtype, device=layer.device))
        return Snapshot(0, buffers, 0, {0: recurrences} if recurrences else {})

    def new_state(self, prefix: Snapshot | None = None, shift: int = 0) -> SequenceState:
        """`shift` is a text token's position less its index. Under M-RoPE a frame has more rows than positions."""
        return SequenceState(prefix or self._empty, shift, self._keep_path)

    @property
    def _head_bytes(self) -> int:
        head = self.head.parameters() if isinstance(self.head, torch.nn.Module) else [self.head]
        return sum(part.nbytes for part in head)

    @property
    def nbytes(self) -> int:
        """The size of the layers' weights and the head's."""
        return sum(layer.nbytes for layer in self.layers) + self._head_bytes

    @property
    def step_bytes(self) -> int:
        """What a plain step reads beside the KV caches: the weights that its row goes through, and recurrent state."""
        return sum(layer.step_bytes for layer in self.layers) + self._head_bytes + self._empty.nbytes

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row in the KV caches."""
        return sum(map(_row_bytes, self._empty.buffers))

    @property
    def recurrent_bytes(self) -> int:
        """The most that a sequence takes beside its KV caches: its state, the next one, and its checkpoints."""
        return (2 + MOST_CHECKPOINTS) * self._empty.nbytes

    @property
    def chunk_rows(self) -> int:
        return CHUNK_ROWS["cpu" if self.device.type == "cpu" else "other"]

    def states_need(self, copies: float) -> Need:
        """The memory for this many copies of a prompt's hidden states."""
        return Need(self.device, copies * self.width * self.dtype.itemsize)

    def _inner_bytes(self, spec: LayerSpec) -> int:
        """For each row of a chunk, what the MLP or a recurrent mixer holds, whichever is more."""
        mixer, mlp, size = spec.mixer, spec.mlp, self.dtype.itemsize
        choices = mlp.chosen if isinstance(mlp, Experts) else 0
        in_mlp = (CHUNK_INNER_STATES * mlp.width + CHOICE_STATES * choices * self.width) * size
        if not isinstance(mixer, GatedDelta):
            return in_mlp
        values = mixer.value_heads * mixer.value_size
        return max(in_mlp, mixer.shape.channels * size + VALUE_STATES * values * torch.float32.itemsize)

    def prefill_needs(self) -> list[Need]:
        """The KV cache, the hidden states, and what a layer holds while it runs."""
        size = self.dtype.itemsize
        chunk = CHUNK_STATES * self.width * size + max(self._inner_bytes(layer.spec) for layer in self.layers)
        rotation = 2 * max(buffer.shape[3] for buffer in self._empty.buffers) * size
        needs = [Need(buffer.device, _row_bytes(buffer)) for buffer in self._empty.buffers]
        needs += [self.states_need(STATE_COPIES), Need(self.device, fixed=self.recurrent_bytes)]
        for device in {layer.device for layer in self.layers}:
            mask = max(layer.mask_bytes(self.dtype) for layer in self.layers if layer.device == device)
            residual = 0 if device == self.device else self.width * size
            needs.append(Need(device, rotation + residual + mask))
            needs.append(Need(device, chunk, most_rows=self.chunk_rows))
        return needs

    def rows_in_free_memory(self, others: Sequence[Need] = ()) -> int:
        """The longest prompt whose prefill would fit on every device, along with the `others`."""
        needs = [*self.prefill_needs(), *others]
        free = {device: free_bytes(device) for device in {need.device for need in needs}}

        def is_too_long(rows: int) -> bool:
            return any(peak_bytes(needs, device, rows) > room for device, room in free.items())

        return bisect_left(range(1, MOST_ROWS), True, key=is_too_long)

    @torch.no_grad()
    def embed(self, ids: Ids) -> Tensor:
        # A larger model of the family may emit a padding id that this one has no row for.
        rows = ops.to_device(ids, self.device).clamp(max=self._embedding_rows - 1)
        return self.spec.embedding(rows[None])[0].to(self.dtype)  # type: ignore[no-any-return]

    @torch.no_grad()
    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [rows, the part of a head that turns] each, for positions [axes or 1, rows]."""
        positions = ops.to_device(positions, self.device)
        batched = positions.expand(3, -1)[:, None] if self.spec.axes == 3 else positions
        cos, sin = self.spec.rotary(positions.new_empty(0, dtype=self.dtype), batched)  # it takes their type from this
        return cos[0].to(self.device).contiguous(), sin[0].to(self.device).contiguous()

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(self.spec.norm(hidden[None]))  # a hook expects a batch
        return logits[0]

    def head_rows(self, ids: Tensor) -> Tensor:
        """The head's weights for some tokens, [ids, width]."""
        head = self.spec.head
        return (
            head.stored[ids].dequantized(self.dtype) if isinstance(head, QuantizedMatrix) else whole_weight(head)[ids]
        )

    @torch.no_grad()
    def forward(self, embeddings: Tensor, segments: Sequence[Segment], tap: Tap | None = None) -> Tensor:
        """One pass over the text of each segment, which commits nothing. It returns the last layer's output."""
        positions = ops.joined([segment.positions for segment in segments])
        hidden, rows = embeddings.clone(), Rows(*self.rotation(positions[None]), segments)
        for index, layer in enumerate(self.layers):
            if layer.device != hidden.device:
                hidden, rows = hidden.to(layer.device), rows.to(layer.device)
            hidden = layer(hidden, rows, index)
            if tap:
                tap(index, hidden)
        return hidden

    def step(self, ids: Ids, segments: Sequence[Segment], tap: Tap | None = None) -> Tensor:
        """A decode pass: the logits after each of these tokens. It does not wait for the device."""
        return self.logits(self.forward(self.embed(ids), segments, tap))

    def prefill(self, prompt: Prompt, state: SequenceState, tap: Tap | None = None, ends: Sequence[int] = ()) -> Chunks:
        """Commits rows that have pictures among them, after which the state can be split into a prefix.

        Rows that are rounded together share their scales, so a run stops at each of the media's `ends`, as reuse does.
        """
        visual = prompt.visual.nonzero()[:, 0]

        def after_layer(index: int, hidden: Tensor) -> None:
            if index < len(prompt.deepstack):
                hidden.index_add_(0, ops.to_device(visual, hidden.device), prompt.deepstack[index].to(hidden))
            if tap:
                tap(index, hidden)

        # The text after the video runs exactly, as it does for a later question, so reuse changes no token.
        rounded = range(max(EXACT_OPENING_ROWS - state.length, 0), max(visual[-1:].tolist(), default=0) + 1)
        rounded = rounded if self.rounds_prefill and rounded else range(0)
        state.unshare(len(prompt.ids))
        return self._in_chunks(prompt.embeddings, prompt.positions, state, after_layer, rounded, ends)

    def prefill_text(self, ids: Ids, state: SequenceState, tap: Tap | None = None) -> Chunks:
        return self._in_chunks(self.embed(ids), None, state, tap)

    def extend(self, ids: Ids, state: SequenceState) -> Tensor:
        """Commits text, and returns the logits after it, [1, vocabulary]."""
        return run_to_end(self.prefill_text(ids, state))

    @torch.no_grad()
    def _in_chunks(
        self,
        embeddings: Tensor,
        positions: Tensor | None,
        state: SequenceState,
        tap: Tap | None,
        rounded: range = range(0),
        cuts: Sequence[int] = (),
    ) -> Chunks:
        """One sequence's pass, a layer at a time. It commits the rows, and returns the logits after the last."""
        segment = state.begin(len(embeddings))
        cos, sin = self.rotation(segment.positions[None] if positions is None else positions)
        hidden = embeddings.clone()  # only now that the rotation's temporaries are gone
        parts = []
        for part, is_rounded in _parts(len(hidden), rounded, self.chunk_rows, cuts):
            own = slice(part.start, part.stop)
            parts.append((own, Rows(cos[own], sin[own], [segment.part(part)], is_rounded)))
        for index, layer in enumerate(self.layers):
            if layer.device != hidden.device:
                hidden, parts = hidden.to(layer.device), [(own, rows.to(layer.device)) for own, rows in parts]
            for own, rows in parts:
                if own.start:
                    yield index
                hidden[own] = layer(hidden[own], rows, index)  # which does nothing if the layer worked in place
            if tap:
                tap(index, hidden)
            yield index + 1
        state.commit()
        return self.logits(hidden[-1:])

    def uv_scores(self, before: Tensor, after: Tensor, visual: Tensor, directions: Tensor) -> Tensor:
        return torch.cat([ops.uv_scores(before, after, rows, directions) for rows in visual.split(self.chunk_rows)])
