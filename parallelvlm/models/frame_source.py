"""A video's pictures as one model needs them: decoded when first asked for, and kept no larger than it takes them."""

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parallelvlm.models.families import Family, Inputs
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.limits import Size
from parallelvlm.video.load import reading_frames
from parallelvlm.vision.frame_cache import frame_key

Picture = NDArray[np.uint8]  # [height, width, 3]


class FrameSource:
    """Its pictures are its own, so once they are read, nothing that happens to the video's file or array matters."""

    def __init__(self, video: Video | VideoFile, family: Family, processor: Any, model_size: Size) -> None:
        self.timestamps, self.duration, self.size = list(video.timestamps), video.duration, video.size
        self.model_size, self._family, self._processor = model_size, family, processor
        self._shrinks = math.prod(model_size) < math.prod(video.size)
        self.nbytes = 3 * len(self.timestamps) * math.prod(model_size if self._shrinks else video.size)
        self._unread: Iterator[Picture] = iter(video.frames) if isinstance(video, Video) else video.read()
        self.pictures: list[Picture] = []

    def _resized(self, pictures: Sequence[Picture]) -> Tensor:
        return self._family.resize(self._processor, _channels_first(pictures), self.model_size)

    def _read(self, count: int) -> None:
        with reading_frames():
            while len(self.pictures) < count:
                picture = next(self._unread)
                own = self._resized([picture])[0].permute(1, 2, 0).numpy() if self._shrinks else picture
                self.pictures.append(np.array(own, order="C"))
        if self.is_loaded:
            self._unread = iter(())  # closes the file

    @property
    def is_loaded(self) -> bool:
        return len(self.pictures) == len(self.timestamps)

    def load(self) -> None:
        self._read(len(self.timestamps))

    def _numbers(self, frames: Sequence[int]) -> list[int]:
        return [number for frame in frames for number in self._family.pictures_of(frame, len(self.timestamps))]

    def _of(self, frames: Sequence[int]) -> list[Picture]:
        numbers = self._numbers(frames)
        self._read(numbers[-1] + 1)
        return [self.pictures[number] for number in numbers]

    def some(self, frames: Sequence[int]) -> "FrameSource":
        """Only these frames, at their times and their size in the whole video."""
        part = copy.copy(self)
        part.pictures, part._unread = self._of(frames), iter(())
        part.timestamps = [self.timestamps[number] for number in self._numbers(frames)]
        return part

    def key(self, frame: int) -> Hashable:
        return frame_key(self._of([frame]), self.model_size)

    def pixels(self, frames: Sequence[int]) -> Inputs:
        pictures = self._of(frames)
        resized = _channels_first(pictures) if self._shrinks else self._resized(pictures)
        return self._family.preprocess(self._processor, resized)


def _channels_first(pictures: Sequence[Picture]) -> Tensor:
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()
