"""What is remembered of a video between questions."""

import torch
from torch import Tensor

from parallelvlm.drafting.block.drafter import BlockDrafter
from parallelvlm.drafting.pruning import PruneScores, prune
from parallelvlm.drafting.small import SmallWriter
from parallelvlm.locating.features import HeadFeatures
from parallelvlm.models import PromptLayout
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.options import RedundancyOptions
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.prompt import TEXT


class Prefix:
    """One video's prefill. It serves one answer at a time."""

    def __init__(self, layout: PromptLayout, cache: KVCache, keep_ratio: float) -> None:
        self.layout, self.cache = layout, cache
        self.redundancy = RedundancyOptions()
        self.held: list[int] = []  # the ids whose rows the cache holds
        self.frames: FrameSource | None = None
        self.guide: PruneScores | None = None
        self.small: SmallWriter | None = None
        self.block: BlockDrafter | None = None
        self.sight: HeadFeatures | None = None
        self.vision_seconds = self.prefill_seconds = 0.0  # the target's: a drafter's start-up is judged from these
        self._keep_ratio = keep_ratio
        self._keep: Tensor | None = None

    @property
    def prefilled(self) -> bool:
        return len(self.held) >= max(self.layout.end, 1)

    def holds_video_of(self, ids: list[int]) -> bool:
        end = self.layout.end
        return self.prefilled and self.held[:end] == self.layout.shorten(ids)[:end]

    @property
    def nbytes(self) -> int:
        parts = (self.cache, self.layout, self.small and self.small.cache, self.block, self.sight)
        return sum(part.nbytes for part in parts if part)

    def keep(self) -> Tensor:
        """[layout rows]: what a drafter sees. The first question about a video decides it for the later ones."""
        if self._keep is None:
            keep = self.layout.frames == TEXT
            if self.guide:
                keep[~keep] = prune(self.guide, self._keep_ratio)
            self._keep = keep
        return self._keep

    def kept_patches(self) -> Tensor:
        """[pictures, tokens down, tokens across]. Inputs that are not one video come as a single row."""
        layout, keep = self.layout.unpruned_rows(self.keep())
        kept = keep[layout.frames != TEXT].view(layout.grid or (1, 1, layout.visual_tokens))
        return torch.repeat_interleave(kept, -(-layout.pictures // len(kept)), 0)[: layout.pictures]
