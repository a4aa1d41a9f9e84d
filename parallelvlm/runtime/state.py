"""All that a model remembers of one sequence: a KV cache for each attention layer, and a state for each recurrent one.

    segment = state.begin(rows, mask)     # a chain or a tree of tokens
    logits = stack.step(ids, [segment])   # it changes nothing that counts
    state.commit(accepted)                # or begin again, which forgets the pass

Nothing else sets a length or holds a buffer.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from parallelvlm.kernels.plan import MAX_ROWS, RowSpan, describe_cache
from parallelvlm.runtime import ops, pages
from parallelvlm.runtime.recurrence import Recurrence, Scan

GROWTH_ROWS = 64  # at least this many are added at a time
MOST_CHECKPOINTS = 3
LONG_BUFFER_BYTES = 4 << 20
Buffers = Sequence[
    Tensor
]  # by layer, [2, key heads, capacity, head size]: keys, then values. Recurrent ones have no heads
Recurrences = Mapping[int, Recurrence]  # by layer


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A sequence's first `length` tokens, or those of them that follow a prefix. It never changes."""

    length: int
    buffers: Buffers
    rows: int  # how many of the buffers' are in use
    checkpoints: Mapping[int, Recurrences] = field(default_factory=dict)  # by length; its own is among them

    @property
    def nbytes(self) -> int:
        recurrent = sum(each.nbytes for layers in self.checkpoints.values() for each in layers.values())
        return recurrent + sum(buffer.nbytes for buffer in self.buffers)

    def reusable(self, length: int) -> int:
        """The longest start within `length` that a sequence can go on from. A recurrent layer needs a checkpoint."""
        length = min(length, self.length)
        return max((own for own in self.checkpoints if own <= length), default=0) if self.checkpoints else length

    def only(self, rows: Tensor) -> "Snapshot":
        """A prefix of which later tokens attend to just these rows."""
        return replace(
            self, buffers=[each[:, :, rows.to(each.device)].contiguous() for each in self.buffers], rows=len(rows)
        )


@dataclass(frozen=True, eq=False)
class Segment:
    """One sequence's part of a pass. The products are shared among segments, and each is mixed over its own past."""

    span: RowSpan
    position: int  # of its first row, if that is text
    own: Buffers
    prefix: Buffers
    scans: Mapping[int, Scan]  # by recurrent layer
    is_pruned: bool = False  # whether the span's slots leave out some of the prefix

    @property
    def positions(self) -> Tensor:
        """[rows]. A node of a tree stands as far along as it is deep."""
        mask = self.span.mask
        return self.position - 1 + (torch.arange(1, self.span.rows + 1) if mask is None else mask.sum(1))

    def part(self, rows: range) -> "Segment":
        """A part of a chain. A layer takes the parts in order."""
        span = self.span
        slots = None if span.slots is None else span.slots[: span.context + rows.stop]
        return replace(self, span=RowSpan(len(rows), span.start + rows.start, span.shared, slots))

    def within(self, window: int) -> "Segment":
        """A chain that is no longer than `window`. Its last row attends to that many slots, its own included."""
        end = self.span.start + self.span.rows
        slots = torch.arange(max(0, end - window), end, device=self.own[0].device)
        return replace(self, span=self.span._replace(slots=slots), is_pruned=True)

    def describe(self) -> list[list[int]]:
        """Each layer's buffers, as the kernels take them."""
        end, prefix = self.span.own_end, self.prefix if self.span.shared else self.own
        return [describe_cache(own, end, shared) for own, shared in zip(self.own, prefix, strict=True)]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """[key heads, rows, head size] each."""
        end = self.span.own_end
        self.own[layer][:, :, end - self.span.rows : end] = torch.stack([keys, values])

    def read(self, layer: int) -> tuple[Tensor | None, Tensor]:
        """The keys and values that its rows attend to: a whole prefix, which is not copied, and the rest."""
        span = self.span
        own = self.own[layer][:, :, : span.own_end]
        prefix = self.prefix[layer][:, :, : span.shared] if span.shared else None
        if span.slots is None:
            return prefix, own
        slots = span.slots.to(own.device)
        if not self.is_pruned:
            return prefix, own.index_select(2, slots[span.shared :] - span.shared)
        kept = own.index_select(2, (slots - span.shared).clamp(min=0))
        if prefix is not None:
            kept = kept.where(slots[:, None] >= span.shared, prefix.index_select(2, slots.clamp(max=span.shared - 1)))
        return None, kept


KeepPath = Callable[[Segment, Sequence[int]], None]


def keep_path(segment: Segment, rows: Sequence[int]) -> None:
    """Closes the gaps that a tree's other rows leave among these."""
    kept = torch.tensor(rows)
    for buffer in segment.own:
        kept = ops.to_device(kept, buffer.device)
        ops.keep_path(buffer, segment.span.start - segment.span.shared, kept)


class SequenceState:
    """It reads its prefix in place, and has buffers of its own for what follows. One thread uses it at a time."""

    def __init__(self, prefix: Snapshot, shift: int = 0, keep: KeepPath = keep_path) -> None:
        """`shift` is a text token's position less its index."""
        self._prefix, self._shift, self._keep_path = prefix, shift, keep
        self._own = [_resized(buffer, 0, 0) for buffer in prefix.buffers]
        self._shared = prefix.rows  # slots below this are the prefix's
        self._length, self._slot = prefix.length, prefix.rows  # the tokens so far, and where the next is written
        self._seen: tuple[Tensor, int] | None = None  # if set, it attends to these slots, and to all from this one on
        self._is_pruned = False
        self._recurrences = prefix.checkpoints.get(prefix.length, {})
        self._checkpoints: dict[int, Recurrences] = {}
        self._marks: set[int] = set()
        self._pass: Segment | None = None

    @property
    def length(self) -> int:
        return self._length

    @property
    def _written(self) -> int:
        """How many rows of its own buffers are in use."""
        return self._slot - self._shared

    def begin(self, rows: int, mask: Tensor | None = None) -> Segment:
        """A pass over the next tokens: a chain, or a tree whose `mask` [rows, rows] has each row's path."""
        self._reserve(rows)
        slots = None
        if self._seen:
            seen, first = self._seen
            slots = torch.cat([seen, torch.arange(first, self._slot + rows, device=seen.device)])
        span = RowSpan(rows, self._slot, self._shared, slots, mask)
        scans = {layer: Scan(each, self._length, self._marks) for layer, each in self._recurrences.items()}
        position = self._length + self._shift
        self._pass = Segment(span, position, list(self._own), self._prefix.buffers, scans, self._is_pruned)
        return self._pass

    def commit(self, rows: Sequence[int] | None = None) -> None:
        """Adds a path of the last pass, or all of it. Of a chain longer than MAX_ROWS, only all can be added."""
        assert self._pass, "no pass has begun"
        segment, self._pass = self._pass, None
        count = segment.span.rows if rows is None else len(rows)
        assert count == segment.span.rows or segment.span.mask is not None or segment.span.rows <= MAX_ROWS
        if rows and rows[-1] != count - 1:
            self._keep_path(segment, rows)
        self._recurrences = {layer: scan.accept(rows) for layer, scan in segment.scans.items()}
        self._length, self._slot = self._length + count, self._slot + count
        reached = {mark for mark in self._marks if mark <= self._length}
        self._marks -= reached
        for mark in reached if segment.scans else ():
            self._checkpoints[mark] = {layer: scan.checkpoints[mark] for layer, scan in segment.scans.items()}
        self._checkpoints = dict(sorted(self._checkpoints.items())[-MOST_CHECKPOINTS:])

    def keys(self, layer: int) -> Tensor:
        """[key heads, keys, head size], once that layer has run in a prefill."""
        assert self._pass and not self._shared
        return self._pass.read(layer)[1][0]

    def mark(self, length: int) -> None:
        """Asks for a checkpoint when it gets this far, so that `rewind`, `split` or a snapshot can go back there."""
        if length > self._length:
            self._marks.add(length)

    def rewind(self, length: int) -> None:
        """Goes back to `length`, or as near below it as there is a checkpoint. The prefix always stays."""
        if length < self._length:
            self._go_to(self._as_snapshot(), length)

    def scratch(self, rows: int, seen: Tensor | None = None) -> "SequenceState":
        """For a drafter: it goes on from here for up to `rows` tokens, even while this one makes its next pass.

        It shares the buffers, and writes at their far end. Of the prefix, it attends to the `seen` rows, if given.
        """
        self._reserve(MAX_ROWS + rows)
        other = copy.copy(self)
        other._is_pruned = seen is not None
        seen = torch.arange(self._shared) if seen is None else seen
        seen = torch.cat([seen, torch.arange(self._shared, self._slot)])
        other._own, other._marks, other._pass = list(self._own), set(), None
        other._checkpoints = {self._length: self._recurrences}  # not to be freed while another stream may read them
        other._slot = self._shared + self._capacity - rows
        other._seen = (ops.to_device(seen, self._own[0].device), other._slot)
        return other

    def snapshot(self) -> Snapshot:
        """A copy of what follows its prefix."""
        whole = self._as_snapshot()
        return replace(whole, buffers=[_resized(buffer, whole.rows, whole.rows) for buffer in whole.buffers])

    def restore(self, snapshot: Snapshot, length: int) -> None:
        """Copies as much of the first `length` tokens as it can from a snapshot that follows the same prefix."""
        self._go_to(snapshot, length)
        self._own = [_resized(buffer, self._written, self._written) for buffer in snapshot.buffers]

    def unshare(self, room: int) -> None:
        """Copies its prefix into buffers of its own, with room for this many more rows, to build a longer prefix."""
        for layer, (shared, own) in enumerate(zip(self._prefix.buffers, self._own, strict=True)):
            self._own[layer] = _resized(shared, self._shared, self._slot + room)
            self._own[layer][:, :, self._shared : self._slot] = own[:, :, : self._written]
        self._shared = 0

    def split(self, length: int) -> Snapshot:
        """After `unshare`, gives its buffers away as a prefix of a marked length. It keeps a copy of the rest."""
        whole = self._as_snapshot()
        rows = self._slot - (self._length - length)
        self._prefix = Snapshot(
            length, whole.buffers, rows, {length: whole.checkpoints[length]} if self._recurrences else {}
        )
        rest = self._slot - rows
        self._own, self._shared = [_resized(buffer[:, :, rows:], rest, rest) for buffer in whole.buffers], rows
        self._checkpoints = {mark: each for mark, each in self._checkpoints.items() if mark > length}
        return self._prefix

    def _as_snapshot(self) -> Snapshot:
        """Over its own buffers, so only until it is next written to."""
        checkpoints = self._checkpoints | {self._length: self._recurrences} if self._recurrences else {}
        return Snapshot(self._length, self._own, self._written, checkpoints)

    def _go_to(self, snapshot: Snapshot, length: int) -> None:
        prefix = self._prefix
        self._length = max(snapshot.reusable(length), prefix.length)
        self._slot = prefix.rows + self._length - prefix.length
        self._recurrences = {**snapshot.checkpoints, **prefix.checkpoints}.get(self._length, {})
        self._checkpoints = {
            mark: each for mark, each in snapshot.checkpoints.items() if prefix.length < mark <= self._length
        }
        self._marks = {mark for mark in self._marks if mark > self._length}
        self._pass = None

    @property
    def _capacity(self) -> int:
        return min(buffer.shape[2] for buffer in self._own)

    def _reserve(self, rows: int) -> None:
        """It grows by half, so that a long answer is copied only a few times, and a layer at a time, to save memory."""
        written = self._written
        if written + rows > self._capacity:
            for layer, buffer in enumerate(self._own):
                self._own[layer] = _resized(buffer, written, written + rows + max(GROWTH_ROWS, written // 2))


@torch.inference_mode(False)  # a buffer outlives its caller's mode, and other threads write to it
def _resized(buffer: Tensor, rows: int, capacity: int) -> Tensor:
    """A new buffer, with a copy of this one's first rows."""
    resized = buffer.new_empty(2, buffer.shape[1], capacity, buffer.shape[3])
    if resized.nbytes >= LONG_BUFFER_BYTES:  # each step reads all of it, and would miss the TLB every 4 KB
        pages.advise(resized, pages.HUGE_PAGES)
    resized[:, :, :rows] = buffer[:, :, :rows]
    return resized
