"""The visual part of a prompt before it is encoded: where its rows are, and how to get any frame's pixels."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.models.families import Family, Inputs
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.runtime.prompt import TEXT


@dataclass(frozen=True)
class PromptLayout:
    ids: Tensor  # [rows]: the prompt that it first came in
    positions: Tensor  # [axes, rows]
    frames: Tensor  # [rows], as in Prompt
    placeholders: Tensor  # the rows that the vision tower fills
    grid: tuple[int, int, int] | None  # frames, tokens down, tokens across; None for images or several videos
    pixels: Callable[[list[int]], Inputs]  # the model's inputs for these frames
    pictures: int  # how many the frames were made of
    nbytes: int  # of pixels held
    family: Family
    frame_key: Callable[[int], Hashable] | None = None  # equal for frames of equal content
    unpruned: "tuple[PromptLayout, Tensor] | None" = None  # after EVS: what this was, and which of its rows are left

    def pictures_of(self, frame: int) -> range:
        return self.family.pictures_of(frame, self.pictures)

    def filled_rows(self, frames: list[int]) -> Tensor:
        """The rows that the tower gives for these frames: theirs and any that close the video, or else all."""
        if not self.grid:
            return torch.arange(len(self.ids))
        closing = self.placeholders[self.frames[self.placeholders] == TEXT]
        return torch.cat([torch.isin(self.frames, torch.tensor(frames)).nonzero()[:, 0], closing])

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

    @property
    def end(self) -> int:
        """The first row of the text that follows. Questions about one video differ only from here on."""
        return int(self.placeholders[-1]) + 1 if len(self.placeholders) else 0

    @property
    def shift(self) -> int:
        """The position of such a row less its index. Under M-RoPE a frame has more rows than positions."""
        return int(self.positions[:, -1].max()) + 1 - len(self.ids)


def lay_out(family: Family, model: Any, ids: Tensor, inputs: Inputs, source: FrameSource | None = None) -> PromptLayout:
    """Takes pixels from `source` if there is one, else from `inputs`."""
    placeholders = torch.isin(ids, torch.tensor(family.placeholder_ids)).nonzero()[:, 0]
    frames = torch.full_like(ids, TEXT)
    visual = {name: value for name, value in inputs.items() if name not in ("attention_mask", "mm_token_type_ids")}
    if grid := family.grid(inputs):
        count, each = grid[0], grid[1] * grid[2]
        if len(placeholders) != count * each + family.closing_rows:
            raise OptionError(f"the prompt has {len(placeholders)} video tokens, and the frames make {count * each}")
        frames[placeholders[: count * each]] = torch.arange(count).repeat_interleave(each)
    elif any(name.startswith("pixel_values") for name in visual):
        frames[placeholders] = 0  # encoded in one go, and pruned as if it were one frame
    else:
        placeholders = placeholders[:0]

    def pixels(chosen: list[int]) -> Inputs:
        if source:
            return source.pixels(chosen)
        return family.slice(inputs, chosen) if grid else visual

    pictures = len(source.timestamps) if source else (grid[0] * family.pictures_per_frame if grid else 1)
    positions = family.positions(model, ids, inputs)
    key, held = (source.key, source.nbytes) if source else (None, 0)
    return PromptLayout(ids, positions, frames, placeholders, grid, pixels, pictures, held, family, key)
