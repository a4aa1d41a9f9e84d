"""The language model's layer loop. It keeps no state: the caller owns the cache."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from parallelvlm.kernels.cpu import PackedMatrix
from parallelvlm.kernels.cpu.int8 import Int8Backend, RoundedMatrix
from parallelvlm.runtime import ops
from parallelvlm.runtime.cache import KVCache, Segment
from parallelvlm.runtime.layers import ModuleLayer, PackedLayer, Rows
from parallelvlm.runtime.memory import Need, peak_bytes
from parallelvlm.runtime.packing import Packer, is_plain_linear
from parallelvlm.runtime.placement import device_of, free_bytes, is_resident, whole_weight
from parallelvlm.runtime.prompt import Prompt, text_positions

# Called with a layer's index and its output [rows, width]. The next layer may overwrite that: copy what you keep.
Tap = Callable[[int, Tensor], None]
Ids = Sequence[int] | Tensor
Result = TypeVar("Result")
# Long work that can be put aside between its chunks. After each it yields how many layers are done.
Chunks = Generator[int, None, Tensor]
CHUNK_ROWS = {"cpu": 1024, "other": 4096}  # a layer takes a longer prompt in parts, which bounds its activations
STATE_COPIES = 2  # of a prompt's hidden states in a prefill: the embeddings and the residual stream
CHUNK_STATES, CHUNK_INNER_STATES = 6, 3  # a layer holds this many for a chunk, at the model's width and at its MLP's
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


def _parts(count: int, rounded: range, longest: int) -> list[tuple[slice, bool]]:
    """Even runs of at most `longest` rows, each with whether it is among the `rounded`."""
    parts = []
    for rows in filter(None, (range(rounded.start), rounded, range(rounded.stop, count))):
        number = -(-len(rows) // longest)
        edges = [rows.start + len(rows) * index // number for index in range(number + 1)]
        parts += [(slice(*pair), rows is rounded) for pair in pairwise(edges)]
    return parts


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
    queues = False  # whether a decode pass is best launched on tokens that the host has not read

    def __init__(self, decoder: Any, head: Any, axes: int, packer: Packer | None = None) -> None:
        self._embedding, self._rotary, self._norm = decoder.get_input_embeddings(), decoder.rotary_emb, decoder.norm
        self._axes = axes
        self.device = device_of(self._embedding)
        weights = (*decoder.parameters(), *head.parameters())
        self.is_whole = all(is_resident(weight) and weight.device == self.device for weight in weights)
        self.vocabulary: int = head.out_features
        self.width: int = decoder.config.hidden_size
        self._inner_width: int = decoder.config.intermediate_size
        self._embedding_rows: int = decoder.config.vocab_size
        self.layers = [
            PackedLayer(layer, packer) if packer and PackedLayer.fits(layer, packer.backend) else ModuleLayer(layer)
            for layer in decoder.layers
        ]
        self.head: Any = packer.pack_head(head, self._embedding) if packer and is_plain_linear(head) else head
        packed = any(isinstance(layer, PackedLayer) for layer in self.layers)
        self._rounds = bool(packer and packer.int8)
        self.dtype: torch.dtype = torch.float32 if packer else self._embedding.weight.dtype  # of the activations
        self.backend = packer.backend.instruction_set if packer and packed else "pytorch"

    def rounded(self, backend: Int8Backend, bits: int) -> Generator[None, None, "TextStack"]:
        """Makes a copy of a packed stack in 4 or 8 bits, a layer at a time. It shares the embedding and the norms."""
        twin = copy.copy(self)
        twin.layers, twin._rounds = [], False
        for layer in self.layers:
            assert isinstance(layer, PackedLayer)
            twin.layers.append(layer.rounded(backend, bits))
            yield
        twin.head = RoundedMatrix(backend, self.head, bits)
        vars(twin).pop("nbytes", None)
        return twin

    @cached_property
    def nbytes(self) -> int:
        """Of the weights that every step reads."""
        head = self.head.parameters() if isinstance(self.head, torch.nn.Module) else [self.head]
        return sum(part.nbytes for part in (*self.layers, *head))

    @cached_property
    def row_bytes(self) -> int:
        """Of one row in a KV cache."""
        return self.new_cache(1).nbytes

    @property
    def chunk_rows(self) -> int:
        return CHUNK_ROWS["cpu" if self.device.type == "cpu" else "other"]

    def states_need(self, copies: float) -> Need:
        """For this many copies of a prompt's hidden states."""
        return Need(self.device, copies * self.width * self.dtype.itemsize)

    def prefill_needs(self) -> list[Need]:
        """The KV cache, the hidden states, and what a layer holds while it runs."""
        size = self.dtype.itemsize
        chunk = (CHUNK_STATES * self.width + CHUNK_INNER_STATES * self._inner_width) * size
        needs = [Need(rows.device, rows.nbytes) for rows in self.new_cache(1).layers]
        needs.append(self.states_need(STATE_COPIES))
        for device, layer in {layer.device: layer for layer in self.layers}.items():
            rotation = 2 * layer.head_size * size
            residual = 0 if device == self.device else self.width * size
            needs.append(Need(device, rotation + residual + layer.mask_bytes(self.dtype)))
            needs.append(Need(device, chunk, most_rows=self.chunk_rows))
        return needs

    def rows_in_free_memory(self, others: Sequence[Need] = ()) -> int:
        """The longest prompt whose prefill would fit on every device, along with the `others`."""
        needs = [*self.prefill_needs(), *others]
        free = {device: free_bytes(device) for device in {need.device for need in needs}}

        def is_too_long(rows: int) -> bool:
            return any(peak_bytes(needs, device, rows) > room for device, room in free.items())

        return bisect_left(range(1, MOST_ROWS), True, key=is_too_long)

    @torch.inference_mode(False)
    def new_cache(self, capacity: int) -> KVCache:
        shapes = [((2, layer.key_heads, capacity, layer.head_size), layer.device) for layer in self.layers]
        return KVCache([torch.empty(shape, dtype=self.dtype, device=device) for shape, device in shapes])

    @torch.no_grad()
    def embed(self, ids: Ids) -> Tensor:
        # A larger model of the family may emit a padding id that this one has no row for.
        rows = ops.to_device(ids, self.device).clamp(max=self._embedding_rows - 1)
        return self._embedding(rows[None])[0].to(self.dtype)  # type: ignore[no-any-return]

    @torch.no_grad()
    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [rows, head size] each, for positions [axes or 1, rows]."""
        positions = ops.to_device(positions, self.device)
        batched = positions.expand(3, -1)[:, None] if self._axes == 3 else positions
        cos, sin = self._rotary(positions.new_empty(0, dtype=self.dtype), batched)  # it takes their type from this
        return cos[0].to(self.device).contiguous(), sin[0].to(self.device).contiguous()

    @torch.no_grad()
    def forward(
        self, embeddings: Tensor, positions: Tensor, segments: Sequence[Segment], tap: Tap | None = None
    ) -> Tensor:
        """One pass: appends each segment's rows to its cache, and returns the last layer's output."""
        hidden, rows = embeddings.clone(), Rows(*self.rotation(positions), segments)
        for index, layer in enumerate(self.layers):
            if layer.device != hidden.device:
                hidden, rows = hidden.to(layer.device), rows.to(layer.device)
            hidden = layer(hidden, rows, index)
            if tap:
                tap(index, hidden)
        for cache, span in segments:
            cache.length += span.rows
        return hidden

    @torch.no_grad()
    def _forward_in_chunks(
        self, embeddings: Tensor, positions: Tensor, cache: KVCache, tap: Tap | None, rounded: range = range(0)
    ) -> Chunks:
        """`forward` for one sequence, a layer at a time. It returns the logits after the last row, [1, vocabulary]."""
        cos, sin = self.rotation(positions)  # first, so that its temporaries are gone before the copy is made
        hidden = embeddings.clone()
        parts = []
        for part, is_rounded in _parts(len(hidden), rounded, self.chunk_rows):
            ahead = replace(cache, length=cache.length + part.start)
            parts.append((part, Rows(cos[part], sin[part], [ahead.segment(part.stop - part.start)], is_rounded)))
        for index, layer in enumerate(self.layers):
            if layer.device != hidden.device:
                hidden, parts = hidden.to(layer.device), [(part, rows.to(layer.device)) for part, rows in parts]
            for part, rows in parts:
                if part.start:
                    yield index
                own = hidden[part]
                own.copy_(layer(own, rows, index))  # which does nothing if the layer worked in place
            if tap:
                tap(index, hidden)
            yield index + 1
        cache.length += len(hidden)
        return self.logits(hidden[-1:])

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(self._norm(hidden[None]))  # a hook expects a batch
        return logits[0]

    def head_rows(self, ids: Tensor) -> Tensor:
        """The head's weights for some tokens, [ids, width]."""
        return self.head.rows(ids) if isinstance(self.head, PackedMatrix) else whole_weight(self.head)[ids]

    def prefill(self, prompt: Prompt, cache: KVCache, tap: Tap | None = None) -> Chunks:
        """Fills an empty cache, and returns the logits after the prompt."""

        def after_layer(index: int, hidden: Tensor) -> None:
            if index < len(prompt.deepstack):
                visual = ops.to_device(prompt.visual.nonzero()[:, 0], hidden.device)
                hidden.index_add_(0, visual, prompt.deepstack[index].to(hidden))
            if tap:
                tap(index, hidden)

        # The text after the video runs exactly, as it does for a later question, so reuse changes no token.
        rounded = range(EXACT_OPENING_ROWS, max(prompt.visual.nonzero()[-1:, 0].tolist(), default=0) + 1)
        rounded = rounded if self._rounds and rounded else range(0)
        return self._forward_in_chunks(prompt.embeddings, prompt.positions, cache, after_layer, rounded)

    def prefill_text(self, ids: Ids, position: int, cache: KVCache, tap: Tap | None = None) -> Chunks:
        """Appends text whose first token stands at `position`, and returns the logits after it."""
        return self._forward_in_chunks(self.embed(ids), text_positions(position, len(ids)), cache, tap)

    def extend(self, ids: Ids, position: int, cache: KVCache) -> Tensor:
        return run_to_end(self.prefill_text(ids, position, cache))

    def step(self, ids: Ids, positions: Tensor, segments: Sequence[Segment], tap: Tap | None = None) -> Tensor:
        """A decode pass: the logits after each of these tokens. It does not wait for the device."""
        return self.logits(self.forward(self.embed(ids), positions, segments, tap))

    def keep_path(self, cache: KVCache, start: int, rows: Sequence[int]) -> None:
        cache.keep_path(start, rows)

    def uv_scores(self, before: Tensor, after: Tensor, visual: Tensor, directions: Tensor) -> Tensor:
        return torch.cat([ops.uv_scores(before, after, rows, directions) for rows in visual.split(self.chunk_rows)])
