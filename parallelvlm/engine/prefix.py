"""The prefix cache: a video's rows are computed and stored once, however many requests use them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from parallelvlm.drafting.chain import PrefillTimes
from parallelvlm.drafting.pruning import PruneScores, prune
from parallelvlm.models import PromptLayout
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.options import PREFILL_CACHE_MB
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.prompt import TEXT, shared_prefix

TEXT_SHARE = 1 / 8  # of the usual bound: what is left for later questions beside a video that fills it


@dataclass(frozen=True, eq=False)
class Tail:
    """Text after a prefix that some request has computed. It never changes: a later request copies what it shares."""

    ids: Sequence[int]
    rows: Sequence[Tensor]  # [2, key heads, ids, head size] for each layer
    drafters: Mapping[str, Any] = field(default_factory=dict)  # what each saved

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.rows, *self.drafters.values()))


class Prefix:
    """A prompt up to the end of its last video or image. One request builds it, and after that it is only read."""

    layout: PromptLayout  # these two once it is built
    cache: KVCache

    def __init__(self, key: Hashable, keep_ratio: float) -> None:
        self.key, self._keep_ratio = key, keep_ratio
        self.users: set[object] = set()
        self.first_tail: Tail | None = None  # the first question, whose rows lie in `cache`
        self.tails: WeakSet[Tail] = WeakSet()  # later ones last as long as the prefix cache or a chat holds them
        self.reset()

    def reset(self) -> None:
        """Forgets all that a build has left, since it may have been cancelled, and its question may be another."""
        self.scores: PruneScores | None = None
        self.times = PrefillTimes()
        self.visual_states: Tensor | None = None  # [visual rows, taps * width], for a shape head
        self.drafters: dict[str, Any] = {}  # what each keeps for all requests on this prefix
        self._keep: Tensor | None = None

    @property
    def is_built(self) -> bool:
        return self.first_tail is not None

    @property
    def nbytes(self) -> int:
        saved = self.first_tail.drafters.values() if self.first_tail else ()
        parts = (self.cache, self.layout, self.visual_states, *self.drafters.values(), *saved)
        return sum(part.nbytes for part in parts if part is not None)

    def longest_tail(self, text: Sequence[int]) -> tuple[Tail, int]:
        """The tail that has the most of `text`, and how many tokens that is."""
        assert self.first_tail
        matches = [(tail, shared_prefix(tail.ids, text)) for tail in (*self.tails, self.first_tail)]
        return max(matches, key=lambda match: (match[1], len(match[0].drafters)))

    def keep(self) -> Tensor:
        """[layout rows]: what a drafter sees. The first question about a video decides it for the later ones."""
        if self._keep is None:
            keep = self.layout.frames == TEXT
            if self.scores:
                keep[~keep] = prune(self.scores, self._keep_ratio)
            self._keep = keep
        return self._keep

    def patches(self, kept_rows: Tensor) -> Tensor:
        """A mask of rows as [pictures, tokens down, tokens across]. Other inputs than one video give one row."""
        layout, keep = self.layout.unpruned_rows(kept_rows)
        kept = keep[layout.frames != TEXT].view(layout.grid or (1, 1, layout.visual_tokens))
        pictures = layout.media[0].pictures if layout.grid else 1
        return torch.repeat_interleave(kept, -(-pictures // len(kept)), 0)[:pictures]


class PrefixCache:
    """A prefix stays for as long as it has users. Beyond that, prefixes, tails and encoded frames share `recent`."""

    def __init__(self, megabytes: float | None, keep_ratio: float) -> None:
        """With no bound given, it has the usual one, and goes past that to keep the last video."""
        self._keeps_last, self._keep_ratio = megabytes is None, keep_ratio
        self.recent = LruCache((PREFILL_CACHE_MB if megabytes is None else megabytes) * 2**20)
        self.frame_sources: WeakValueDictionary[Hashable, FrameSource] = WeakValueDictionary()  # of those prefixes
        self._in_use: dict[Hashable, Prefix] = {}
        # A chat lets go of its prefix when it is collected, which can be inside `recent`. Two locks could deadlock.
        self._lock = self.recent.lock

    def acquire(self, key: Hashable, user: object) -> Prefix:
        """The prefix of this key, which may not be built yet. It stays until `user` has released it."""
        with self._lock:
            prefix = self._in_use.get(key) or self.recent.get(key) or Prefix(key, self._keep_ratio)
            if key is not None:
                self._in_use[key] = prefix
                prefix.users.add(user)
            return prefix

    def release(self, key: Hashable, user: object) -> None:
        """It does nothing if `user` does not hold that prefix."""
        with self._lock:
            if prefix := self._in_use.get(key):
                prefix.users.discard(user)
                if not prefix.users:
                    del self._in_use[key]

    def remember(self, prefix: Prefix, tail: Tail | None) -> None:
        """Keeps them for later requests, if they fit. The prefix goes in last, so that it outlasts its tails."""
        if prefix.key is None or not prefix.is_built:
            return
        if self._keeps_last and prefix.layout.end:
            self.recent.stretch(prefix.nbytes + (tail.nbytes if tail else 0) + TEXT_SHARE * PREFILL_CACHE_MB * 2**20)
        if tail:
            for earlier in [each for each in prefix.tails if shared_prefix(each.ids, tail.ids) == len(each.ids)]:
                self.recent.take(earlier)
            prefix.tails.add(tail)
            if prefix.nbytes + tail.nbytes <= self.recent.limit:
                self.recent.put(tail, tail)
        self.recent.put(prefix.key, prefix)
