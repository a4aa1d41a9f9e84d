"""The `small` drafter: a small model of the same family, which sees only what pruning kept."""

from collections.abc import Callable, Iterator

from torch import Tensor

from parallelvlm.cache import KVCache
from parallelvlm.drafters.device import continuation
from parallelvlm.drafters.protocol import Brief
from parallelvlm.models import Vlm
from parallelvlm.prompt import shared_prefix
from parallelvlm.stack import Ids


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

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        stack, cache, text = self._model.stack, self.cache, self._question + answer
        assert cache is not None
        del self._text[shared_prefix(self._text, text[:-1]) :]
        cache.length = self._video_rows + len(self._text)

        def extend(ids: Ids) -> Tensor:
            logits = stack.extend(ids, self._position + cache.length - self._video_rows, cache)
            if not isinstance(ids, Tensor):  # those that the host has not read run again, in the next first pass
                self._text += ids
            return logits

        yield from continuation(stack, extend, text[len(self._text) :], answer, self._sampler)
