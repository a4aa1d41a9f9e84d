"""The visual part of a prompt before it is encoded: where its rows are, and how to get any frame's pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.models.families import Family, Inputs
from parallelvlm.prompt import TEXT
from parallelvlm.video import Video, VideoFile


@dataclass(frozen=True)
class Footage:
    ids: Tensor  # [rows]: the prompt that it first came in
    positions: Tensor  # [axes, rows]
    frames: Tensor  # [rows], as in Prompt
    placeholders: Tensor  # the rows that the vision tower fills
    grid: tuple[int, int, int] | None  # frames, tokens down, tokens across; None for images or several videos
    pixels: Callable[[list[int]], Inputs]  # the model's inputs for these frames
    pictures: int  # how many the frames were made of
    nbytes: int  # of pixels held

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


def lay_out(family: Family, model: Any, ids: Tensor, inputs: Inputs, reel: "Reel | None" = None) -> Footage:
    """Takes pixels from `reel` if there is one, else from `inputs`."""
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
        if reel:
            return reel.preprocess(family, chosen, inputs)
        return family.slice(inputs, chosen) if grid else visual

    pictures = reel.count if reel else (grid[0] * family.pictures_per_frame if grid else 1)
    positions = family.positions(model, ids, inputs)
    return Footage(ids, positions, frames, placeholders, grid, pixels, pictures, reel.nbytes if reel else 0)


class Reel:
    """A video's pictures, decoded when they are first asked for and then kept for a drafter."""

    def __init__(self, video: Video | VideoFile, processor: Any) -> None:
        self._processor = processor
        self.count = len(video.timestamps)
        self._unread = iter(video.frames.copy()) if isinstance(video, Video) else video.read()
        self._pictures: list[NDArray[np.uint8]] = []
        self.nbytes = 3 * self.count * video.size[0] * video.size[1]

    def preprocess(self, family: Family, frames: list[int], whole: Inputs) -> Inputs:
        each = family.pictures_per_frame
        wanted = [index for frame in frames for index in range(frame * each, min((frame + 1) * each, self.count))]
        while len(self._pictures) <= wanted[-1]:
            self._pictures.append(next(self._unread))
        if len(self._pictures) == self.count:
            self._unread = iter(())  # closes the file
        pictures = torch.from_numpy(np.stack([self._pictures[index] for index in wanted]))
        return family.preprocess(self._processor, pictures.permute(0, 3, 1, 2).contiguous(), whole)
