"""What is remembered of a video between questions, and a bounded shelf for it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

import torch
from torch import Tensor

from parallelvlm.cache import KVCache
from parallelvlm.drafters.block.drafter import BlockDrafter
from parallelvlm.drafters.small import SmallWriter
from parallelvlm.locating.sight import Sight
from parallelvlm.models import Footage
from parallelvlm.prompt import TEXT
from parallelvlm.pruning import Guide, prune


class Scene:
    """One video's prefill. It serves one answer at a time."""

    def __init__(self, footage: Footage, cache: KVCache, keep_ratio: float) -> None:
        self.footage, self.cache = footage, cache
        self.held: list[int] = []  # the ids whose rows the cache holds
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
        footage = self.footage
        kept = self.keep()[footage.frames != TEXT].view(footage.grid or (1, 1, footage.visual_tokens))
        return torch.repeat_interleave(kept, -(-footage.pictures // len(kept)), 0)[: footage.pictures]


class Shelf:
    """The most recently used scenes, within `limit` bytes. Taking one removes it, so no two threads share it."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._scenes: OrderedDict[Hashable, Scene] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> Scene | None:
        with self._lock:
            return self._scenes.pop(key, None)

    def put(self, key: Hashable, scene: Scene) -> None:
        with self._lock:
            if scene.prefilled and scene.nbytes <= self.limit:
                self._scenes[key] = scene
            while sum(scene.nbytes for scene in self._scenes.values()) > self.limit:
                self._scenes.popitem(last=False)
