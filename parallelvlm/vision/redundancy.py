"""What a video repeats: whole frames, found before the tower, and single tokens, found after it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import cosine_similarity

CELLS = 128  # along a picture's longer side. Averaging within a cell removes sensor and compression noise
CHANGE = 20  # levels of 255, in any colour of any one cell


def _cells(picture: NDArray[np.uint8]) -> NDArray[np.int16]:
    return np.asarray(Image.fromarray(picture).reduce(-(-max(picture.shape[:2]) // CELLS)), np.int16)


def changing_frames(pictures: Sequence[NDArray[np.uint8]], pictures_per_frame: int) -> list[int]:
    """The frames that differ from the last one kept. One cell is enough, so that a small moving object counts."""
    kept, last = [], None
    for frame, first in enumerate(range(0, len(pictures), pictures_per_frame)):
        cells = [_cells(picture) for picture in pictures[first : first + pictures_per_frame]]
        if last is None or any(np.abs(own - last).max() > CHANGE for own in cells):
            kept.append(frame)
            last = cells[-1]
    return kept


def efficient_video_sampling(tokens: Tensor, pruning_rate: float) -> Tensor:
    """EVS: which `tokens` [frames, tokens, width] to keep. It drops those most like the same place a frame earlier."""
    frames, each, _ = tokens.shape
    change = [1 - cosine_similarity(tokens[frame].float(), tokens[frame - 1].float()) for frame in range(1, frames)]
    scores = torch.stack([torch.full((each,), torch.inf), *(part.cpu() for part in change)]).flatten()
    best = scores.argsort(descending=True, stable=True)[: max(each, int(len(scores) * (1 - pruning_rate)))]
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, best, True).view(frames, each)
