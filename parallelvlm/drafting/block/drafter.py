"""The `block` drafter: listens to the target's passes, and drafts a tree from one pass of its own."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting.block.candidates import Noise
from parallelvlm.drafting.block.context import video_context
from parallelvlm.drafting.block.layouts import is_block_config
from parallelvlm.drafting.block.loading import find_block, open_block
from parallelvlm.drafting.block.model import BlockModel, Rejection, rejection_of
from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter
from parallelvlm.drafting.source import DraftSource, Load
from parallelvlm.models import Vlm
from parallelvlm.runtime import ops
from parallelvlm.runtime.memory import Need


class SavedContext(NamedTuple):
    layers: list[Tensor]  # the context's keys and values
    skipped: int  # how many of the target's rows it lacks
    unread: list[Tensor]  # the target's states for the rows after those, which a full batch never gets to read

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in (*self.layers, *self.unread))


class BlockDrafter(Drafter):
    """Its context has a limited number of the video's rows, and one for each of the target's after the video."""

    name = "block"

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        return is_block_config(settings)

    @classmethod
    def open(cls, source: DraftSource) -> Load:
        checked = open_block(source)
        return lambda target: checked(target).model(target.stack)

    @classmethod
    def find(cls, source: DraftSource, by_name: bool) -> Load:
        return find_block(source.target, required=by_name)

    @classmethod
    def needs(cls, target: Vlm, model: BlockModel, keep_ratio: float) -> list[Need]:
        """It is given every row's states at its taps, before pruning has chosen among them."""
        return [target.stack.states_need(len(model.config.taps))]

    def __init__(self, model: BlockModel, context: DraftContext) -> None:
        self._model, self._context, self.taps = model, context, model.config.taps
        self._memory: list[Tensor] = []
        self._skipped = 0
        self._lacks_media = context.builds_prefix
        self._unread: list[Tensor] = []  # the target's states that are not in `_memory` yet
        if context.reused:
            layers, self._skipped, unread = context.saved[self.name]
            rows, read = context.reused - self._skipped, layers[0].shape[2] if layers else 0
            self._memory = [layer[:, :, :rows] for layer in layers]
            self._unread = [states[: rows - read] for states in unread if rows > read]
        self._rejection: Rejection | None = None
        self._answer: list[int] = []
        self._is_started = False
        self._reading: Future[None] | None = None
        self._thread: ThreadPoolExecutor | None = None

    def needs_scores(self, by_name: bool) -> bool:
        return self._model.config.visual_rows > 0

    def observe(self, states: Tensor) -> None:
        self._join()
        self._unread.append(states)
        self._read_video_early()

    def start(self) -> None:
        self._is_started = True
        self._read_video_early()

    def verified(self, draft: Draft, rows: Sequence[int]) -> None:
        states = self._unread[-1]
        if draft:
            self._unread[-1] = states[ops.to_device(rows, states.device)]
        self._rejection = rejection_of(draft, rows[-1], states) if self._model.network.relay else None

    def commit(self, tokens: Sequence[int]) -> None:
        self._answer += tokens

    def propose(self, size: int) -> Draft | DeviceDraft:
        sampler, config, noise = self._context.sampler, self._model.config, None
        if sampler.seed is not None:
            keys = [sampler.noise_key(len(self._answer) + slot) for slot in range(config.slots)]
            scale = sampler.temperature / config.extension.get("label_temperature", 1.0)
            noise = Noise(torch.tensor(keys)[:, None, None], torch.tensor([scale]))
        with self._context.timer.span("drafter", "draft"):
            self._join()
            self._read()
            return self._model.queue(self._memory, self._answer[-1], size, self._rejection, noise)

    def save(self) -> SavedContext:
        self._join()
        if self._lacks_media:
            self._read()
        return SavedContext(self._memory, self._skipped, [torch.cat(self._unread)] if self._unread else [])

    def close(self) -> None:
        self._join()

    def _read_video_early(self) -> None:
        """Once the last tap and the pruning scores are both in, builds the context while the prefill goes on."""
        if self._is_started and self._unread and self._lacks_media:
            timer, device = self._context.timer, self._unread[0].device
            stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

            def read() -> None:
                with timer.span("drafter", "prefill"), torch.cuda.stream(stream) if stream else nullcontext():
                    self._read()

            self._thread = ThreadPoolExecutor(1, "parallelvlm-drafter")
            self._reading = self._thread.submit(read)

    def _join(self) -> None:
        if self._thread and self._reading:
            self._thread.shutdown()
            self._thread = None
            self._reading.result()

    def _read(self) -> None:
        if not self._unread:
            return
        context, config, skipped = self._context, self._model.config, self._skipped
        states = torch.cat(self._unread) if len(self._unread) > 1 else self._unread[0]
        if self._lacks_media:
            first, end = context.reused, context.layout.end
            older = first - skipped - (self._memory[0].shape[2] if self._memory else 0)  # states from before `first`
            video = video_context(context.layout, context.keep, config.visual_rows, with_text=config.is_published)
            video = video[video >= first] - first + older
            states = torch.cat([states[:older], states[video], states[end - first + older :]])
            skipped += end - first - len(video)
        self._memory = self._model.remember(self._memory, states)
        self._unread, self._skipped, self._lacks_media = [], skipped, False
