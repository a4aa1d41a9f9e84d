"""The visual part of a prompt before it is encoded: where its rows are, and how to get any frame's pixels."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import torch
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.models.families import Family, Inputs
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.runtime.prompt import TEXT

# A layout holds at most this much of the text after its last medium. Pruning is scored by that text.
QUESTION_ROWS = 256
Grid = tuple[int, int, int]  # frames, tokens down, tokens across


@dataclass(frozen=True)
class Medium:
    """A video or an image, or else all the pixels of a caller's own processor output."""

    rows: Tensor  # its placeholders in the prompt
    grid: Grid | None  # None if it cannot be cut into frames, and so counts as one
    pixels: Callable[[list[int]], Inputs]  # the model's inputs for these frames
    pictures: int  # how many the frames were made of
    pictures_per_frame: int
    frame_key: Callable[[int], Hashable] | None = None  # equal for frames of equal content
    nbytes: int = 0  # of pixels held
    frame_times: Sequence[float] = ()  # of a video's pictures

    @classmethod
    def of_video(cls, family: Family, rows: Tensor, inputs: Inputs, source: FrameSource) -> "Medium":
        pictures, grid = len(source.timestamps), _checked_grid(family, rows, inputs)
        each = family.pictures_per_frame
        return cls(rows, grid, source.pixels, pictures, each, source.key, source.nbytes, source.frame_times)

    @classmethod
    def of_inputs(cls, family: Family, rows: Tensor, inputs: Inputs, key: Hashable = None) -> "Medium":
        """From a processor's output, with its pixels. `key` stands for their content, if that is known."""
        visual = {name: value for name, value in inputs.items() if name not in ("attention_mask", "mm_token_type_ids")}
        grid, each = _checked_grid(family, rows, inputs), family.pictures_per_frame
        pixels = partial(family.slice, visual) if grid else lambda _: visual
        held = sum(value.nbytes for value in visual.values() if isinstance(value, Tensor))
        return cls(
            rows, grid, pixels, grid[0] * each if grid else 1, each, (lambda frame: (key, frame)) if key else None, held
        )

    @property
    def frame_count(self) -> int:
        return self.grid[0] if self.grid else 1

    @property
    def end(self) -> int:
        """The row after its last placeholder."""
        return int(self.rows[-1]) + 1

    def scoped(self, salt: str) -> "Medium":
        """Its frames are reused only among prompts with this salt."""
        key = self.frame_key
        return replace(self, frame_key=key and (lambda frame: (salt, key(frame))))

    def pictures_of(self, frame: int) -> range:
        return range(self.pictures)[frame * self.pictures_per_frame : (frame + 1) * self.pictures_per_frame]

    def rows_of(self, frames: list[int]) -> Tensor:
        """The rows that the tower gives for these frames: theirs, and any that close the video."""
        if not self.grid:
            return self.rows
        shown = math.prod(self.grid)
        return torch.cat([self.rows[:shown].view(self.frame_count, -1)[frames].flatten(), self.rows[shown:]])


def _checked_grid(family: Family, rows: Tensor, inputs: Inputs) -> Grid | None:
    if (grid := family.grid(inputs)) and len(rows) != math.prod(grid) + family.closing_rows:
        raise OptionError(f"the prompt has {len(rows)} video tokens, and the frames make {math.prod(grid)}")
    return grid


@dataclass(frozen=True)
class PromptLayout:
    ids: Tensor  # [rows]: the start of the prompt that it first came in
    positions: Tensor  # [axes, rows]
    frames: Tensor  # [rows], as in Prompt
    placeholders: Tensor  # the rows that the vision tower fills
    grid: Grid | None  # of a lone video. Anything else is pruned as if it were one frame
    media: Sequence[Medium]  # in the prompt's order
    unpruned: "tuple[PromptLayout, Tensor] | None" = None  # after EVS: what this was, and which of its rows are left

    @classmethod
    def of(cls, ids: Tensor, positions: Tensor, media: Sequence[Medium]) -> "PromptLayout":
        placeholders = torch.cat([ids[:0], *(medium.rows for medium in media)])
        grid, frames = media[0].grid if len(media) == 1 else None, torch.full_like(ids, TEXT)
        if grid:
            frames[placeholders[: math.prod(grid)]] = torch.arange(grid[0]).repeat_interleave(grid[1] * grid[2])
        else:
            frames[placeholders] = 0
        kept = max(placeholders[-1:].tolist(), default=0) + 1 + QUESTION_ROWS
        return cls(ids[:kept], positions[:, :kept], frames[:kept], placeholders, grid, media)

    @property
    def nbytes(self) -> int:
        return sum(medium.nbytes for medium in self.media)

    @property
    def frame_times(self) -> list[float]:
        """The times of the frames of the first video."""
        return next((list(medium.frame_times) for medium in self.media if medium.frame_times), [])

    def from_row(self, start: int) -> "PromptLayout":
        """The rows from `start` on, numbered from 0, and the media among them."""
        if not start:
            return self
        later = [medium for medium in self.media if medium.end > start]
        assert not self.unpruned and all(medium.rows[0] >= start for medium in later), "a medium would be cut in two"
        return PromptLayout(
            self.ids[start:],
            self.positions[:, start:],
            self.frames[start:],
            self.placeholders[self.placeholders >= start] - start,
            self.grid if later else None,
            [replace(medium, rows=medium.rows - start) for medium in later],
        )

    def pruned(self, keep: Tensor) -> "PromptLayout":
        """Only the rows of `keep`, at the positions that they had. Its visual rows count as one frame."""
        placeholders = torch.zeros_like(keep).index_fill(0, self.placeholders, True)[keep].nonzero()[:, 0]
        ids, positions, frames = self.ids[keep], self.positions[:, keep], self.frames[keep].clamp(max=0)
        return replace(
            self,
            ids=ids,
            positions=positions,
            frames=frames,
            placeholders=placeholders,
            grid=None,
            unpruned=(self, keep),
        )

    def unpruned_rows(self, chosen: Tensor) -> "tuple[PromptLayout, Tensor]":
        """The layout before EVS, and a choice of this one's rows as a choice of its rows."""
        if not self.unpruned:
            return self, chosen
        whole, keep = self.unpruned
        return whole, torch.zeros_like(keep).masked_scatter(keep, chosen)

    def shorten(self, ids: list[int]) -> list[int]:
        """A prompt about this video, without the ids of the rows that EVS dropped."""
        if not self.unpruned:
            return ids
        whole, keep = self.unpruned
        return [*compress(ids, keep[: whole.end].tolist()), *ids[whole.end :]]

    @property
    def frame_count(self) -> int:
        return int(self.frames.max()) + 1

    @property
    def visual_tokens(self) -> int:
        return int((self.frames != TEXT).sum())

    @cached_property
    def end(self) -> int:
        """The first row of the text that follows. Questions about one video differ only from here on."""
        return int(self.placeholders[-1]) + 1 if len(self.placeholders) else 0

    @cached_property
    def shift(self) -> int:
        """The position of such a row less its index. Under M-RoPE a frame has more rows than positions."""
        return int(self.positions[:, -1].max()) + 1 - len(self.ids)
