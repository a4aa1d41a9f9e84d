"""The `small` drafter: a small model of the same family, which sees only what pruning kept."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting.chain import ChainCosts, ChainDrafter, PrefillTimes, crowding, pruned_share
from parallelvlm.drafting.costs import time_passes
from parallelvlm.drafting.device import continuation
from parallelvlm.drafting.pairs import check_pair, known_drafter
from parallelvlm.drafting.protocol import DraftContext
from parallelvlm.drafting.pruning import frames_to_keep
from parallelvlm.drafting.source import DraftSource, Load
from parallelvlm.errors import OptionError
from parallelvlm.models import Vlm
from parallelvlm.models.families import FAMILIES, family_of
from parallelvlm.models.loading import choose_device, choose_dtype, local_tokenizer
from parallelvlm.runtime.memory import Need
from parallelvlm.runtime.prompt import shared_prefix
from parallelvlm.runtime.stack import Ids, run_to_end
from parallelvlm.runtime.state import SequenceState, Snapshot

WAIT_SECONDS = 0.05  # for another request's prefill of the video, between looks at whether this one has ended


class SmallModel(NamedTuple):
    small: Vlm
    target: Vlm
    step_seconds: float


@dataclass
class PrunedVideo:
    """The small model's state up to the end of a video. The first request that needs it makes it, for all."""

    snapshot: Snapshot | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes if self.snapshot else 0


class WrittenText(NamedTuple):
    ids: list[int]  # from the end of the video on
    snapshot: Snapshot

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes


class SmallDrafter(ChainDrafter):
    name, agreement = "small", 0.75

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        return str(settings.get("model_type")) in FAMILIES

    @classmethod
    def open(cls, source: DraftSource) -> Load:
        target, model = source.target, source.model
        device = None if source.device is None else choose_device(source.device, "draft_device")
        if source.is_loaded:
            check_pair(target.family, target.processor.tokenizer, family_of(model.config), local_tokenizer(model))
            if device and torch.empty(0, device=device).device != model.device:
                raise OptionError(f"draft_model is on {model.device}; move it to {device}, or give its name")
            return lambda beside: Vlm(model, target.processor, precision=beside.precision)
        small = target.open_sibling(model)
        check_pair(target.family, target.processor.tokenizer, small.family, small.processor.tokenizer)

        def load(beside: Vlm) -> Vlm:
            place = device or beside.stack.device
            alike = place.type == beside.stack.device.type
            dtype = choose_dtype(beside.stack.dtype if alike else "auto", place, small.family.config)
            return small.load(place, dtype, precision=beside.precision if alike else "exact")

        return load

    @classmethod
    def find(cls, source: DraftSource, by_name: bool) -> Load | None:
        if not by_name:  # `auto` downloads nothing
            return None
        name = source.target.name
        if not (known := known_drafter(name)):
            raise OptionError(f"no small drafter is known for {name or 'this model'}; name one as draft_model")
        return cls.open(replace(source, model=known))

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> SmallModel | None:
        small = models.get(cls.name)
        return SmallModel(small, target, time_passes(small.stack, (1,))[1]) if small else None

    @classmethod
    def needs(cls, target: Vlm, model: SmallModel, keep_ratio: float) -> list[Need]:
        """It lays out the whole prompt, and prefills the kept rows."""
        stack, tower = model.small.stack, model.small.tower
        prefill = [need.for_share(keep_ratio) for need in stack.prefill_needs()]
        return [stack.states_need(1 + tower.deepstack_layers), *prefill]

    def __init__(self, model: SmallModel, context: DraftContext) -> None:
        super().__init__(model.small.stack.device, context)
        self._model, self._stack = model, model.small.stack
        self._video: PrunedVideo = context.shared.setdefault(self.name, PrunedVideo())
        self._question = context.ids[context.layout.end :]
        self._state: SequenceState | None = None
        self._text: list[int] = []  # the tokens that `_state` holds after the video

    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts | None:
        if not self._question:  # it needs some text to go on from
            return None
        context, (small, target, own_step), seconds = self.context, self._model, 0.0
        if self._video.snapshot is None:
            frames = max(context.layout.frame_count, 1)
            frame_share = frames_to_keep(frames, context.keep_ratio) / frames
            seconds = times.vision * small.tower.parameters / target.tower.parameters * frame_share
            size = small.stack.step_bytes / target.stack.step_bytes
            seconds += times.prefill * size * context.kept_rows / len(context.ids)
        hidden = times.remaining if self.device != target.stack.device else 0.0
        step = own_step / step_seconds * pruned_share(target.stack, context.kept_rows, len(context.ids))
        return ChainCosts(step, crowding(self.device, target.stack.device), max(0.0, seconds - hidden) / step_seconds)

    def start(self) -> None:
        self.prefill_in_background(self._prefill)

    def _prefill(self) -> None:
        while not self._video.lock.acquire(timeout=WAIT_SECONDS):
            self.check_cancelled()
        try:
            video = self._video.snapshot = self._video.snapshot or self._prefill_video()
        finally:
            self._video.lock.release()
        context = self.context
        # Kept rows keep their positions, so text stands where the target has it.
        self._state = self._stack.new_state(video, context.layout.end + context.layout.shift - video.length)
        if not context.builds_prefix and (earlier := context.saved.get(self.name)):
            self._state.restore(earlier.snapshot, earlier.snapshot.length)
            self._text = list(earlier.ids)

    def _prefill_video(self) -> Snapshot:
        context, state = self.context, self._stack.new_state()
        keep = context.keep.clone()
        keep[context.layout.end :] = False
        if keep.any():
            encoding = self._model.small.encode(context.layout, context.timer, keep, lane="drafter")
            prompt = run_to_end(encoding, self.check_cancelled)
            run_to_end(self._stack.prefill(prompt, state), self.check_cancelled)
        return state.split(state.length)

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        state, text = self._state, self._question + answer
        assert state and self._video.snapshot
        start = self._video.snapshot.length
        state.rewind(start + shared_prefix(self._text, text[:-1]))
        del self._text[state.length - start :]
        state.mark(start + len(self._question) + committed)  # no later round goes back past what the target emitted

        def extend(ids: Ids) -> Tensor:
            logits = self._stack.extend(ids, state)
            if not isinstance(ids, Tensor):  # those that the host has not read run again, in the next first pass
                self._text += ids
            return logits

        yield from continuation(self._stack, extend, text[len(self._text) :], answer, self.context.sampler)

    def save(self) -> WrittenText | None:
        if not (self.is_closed and self._state):  # until then its thread may be writing
            return None
        return WrittenText(self._text, self._state.snapshot())
