"""The `small` drafter: a small model of the same family, which sees only what pruning kept."""

from collections.abc import Callable, Iterator

from parallelvlm.cache import KVCache
from parallelvlm.drafters.protocol import Brief
from parallelvlm.models import Vlm
from parallelvlm.prompt import shared_prefix


class SmallWriter:
    name = "small"
    reads_target_cache = False

    def __init__(self, model: Vlm) -> None:
        self._model, self.device = model, model.stack.device
        self.cache: KVCache | None = None
        self._video_rows = 0  # the cache holds the pruned prompt up to the end of the video,
        self._text: list[int] = []  # and then these tokens

    def prepare(self, brief: Brief, checkpoint: Callable[[], None]) -> None:
        stack, footage = self._model.stack, brief.footage
        if self.cache is None:
            keep = brief.keep().clone()
            keep[footage.end :] = False
            self._video_rows = int(keep.sum())
            cache = stack.new_cache(self._video_rows)
            if self._video_rows:
                prompt = self._model.encode(footage, brief.monitor, lambda *_: checkpoint(), keep, lane="drafter")
                stack.prefill(prompt, cache, lambda *_: checkpoint())
            self.cache = cache
        # Kept rows keep their positions, so the text after them stands where it does for the target.
        self._position = footage.end + footage.shift
        self._question, self._sampler = brief.ids[footage.end :], brief.sampler
        self.cache.reserve(self._video_rows + len(self._question) + brief.sampler.max_new_tokens)

    def write(self, answer: list[int], committed: int) -> Iterator[int]:
        assert self.cache is not None
        text = self._question + answer
        del self._text[shared_prefix(self._text, text[:-1]) :]
        self.cache.length = self._video_rows + len(self._text)
        fresh = text[len(self._text) :]
        while True:
            logits = self._model.stack.extend(fresh, self._position + len(self._text), self.cache)
            self._text += fresh
            fresh = [self._sampler.pick(logits[0], answer)[0]]
            answer += fresh
            yield fresh[0]
