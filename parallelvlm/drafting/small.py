"""The `small` drafter: a small model of the same family, which sees only what pruning kept."""

from collections.abc import Callable, Iterator

from torch import Tensor

from parallelvlm.drafting.device import continuation
from parallelvlm.drafting.protocol import DraftContext
from parallelvlm.models import Vlm
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.prompt import shared_prefix
from parallelvlm.runtime.stack import Ids


class SmallWriter:
    name = "small"
    reads_target_cache = False

    def __init__(self, model: Vlm) -> None:
        self._model, self.device = model, model.stack.device
        self.cache: KVCache | None = None
        self._video_rows = 0  # the cache holds the pruned prompt up to the end of the video,
        self._text: list[int] = []  # and then these tokens

    def prepare(self, context: DraftContext, checkpoint: Callable[[], None]) -> None:
        stack, layout = self._model.stack, context.layout
        if self.cache is None:
            keep = context.keep().clone()
            keep[layout.end :] = False
            self._video_rows = int(keep.sum())
            cache = stack.new_cache(self._video_rows)
            if self._video_rows:
                prompt = self._model.encode(layout, context.monitor, lambda *_: checkpoint(), keep, lane="drafter")
                stack.prefill(prompt, cache, lambda *_: checkpoint())
            self.cache = cache
        # Kept rows keep their positions, so the text after them stands where it does for the target.
        self._position = layout.end + layout.shift
        self._question, self._sampler = context.ids[layout.end :], context.sampler
        self.cache.reserve(self._video_rows + len(self._question) + context.sampler.max_new_tokens)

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
