"""What is remembered of a video between questions."""

import torch
from torch import Tensor

from parallelvlm.cache import KVCache
from parallelvlm.drafters.block.drafter import BlockDrafter
from parallelvlm.drafters.small import SmallWriter
from parallelvlm.locating.sight import Sight
from parallelvlm.models import Footage
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.options import RedundancyOptions
from parallelvlm.prompt import TEXT
from parallelvlm.pruning import Guide, prune


class Scene:
    """One video's prefill. It serves one answer at a time."""

    def __init__(self, footage: Footage, cache: KVCache, keep_ratio: float) -> None:
        self.footage, self.cache = footage, cache
        self.redundancy = RedundancyOptions()
        self.held: list[int] = []  # the ids whose rows the cache holds
        self.frames: FrameSource | None = None
        self.guide: Guide | None = None
        self.small: SmallWriter | None = None
        self.block: BlockDrafter | None = None
        self.sight: Sight | None = None
        self.vision_seconds = self.prefill_seconds = 0.0  # the target's: a drafter's start-up is judged from these
        self._keep_ratio = keep_ratio
        self._keep: Tensor | None = None

    @property
    def prefilled(self) -> bool:
        return len(self.held) >= max(self.footage.end, 1)

    def holds_video_of(self, ids: list[int]) -> bool:
        end = self.footage.end
        return self.prefilled and self.held[:end] == self.footage.shorten(ids)[:end]

    @property
    def nbytes(self) -> int:
        parts = (self.cache, self.footage, self.small and self.small.cache, self.block, self.sight)
        return sum(part.nbytes for part in parts if part)

    def keep(self) -> Tensor:
        """[footage rows]: what a drafter sees. The first question about a video decides it for the later ones."""
        if self._keep is None:
            keep = self.footage.frames == TEXT
            if self.guide:
                keep[~keep] = prune(self.guide, self._keep_ratio)
            self._keep = keep
        return self._keep

    def kept_patches(self) -> Tensor:
        """[pictures, tokens down, tokens across]. Inputs that are not one video come as a single row."""
        footage, keep = self.footage.unpruned_rows(self.keep())
        kept = keep[footage.frames != TEXT].view(footage.grid or (1, 1, footage.visual_tokens))
        return torch.repeat_interleave(kept, -(-footage.pictures // len(kept)), 0)[: footage.pictures]
