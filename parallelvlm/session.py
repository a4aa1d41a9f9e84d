"""The videos and images that are being asked about, and requests about them."""

import math
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from parallelvlm.engine.call import Call
from parallelvlm.engine.core import Engine
from parallelvlm.engine.request import Request
from parallelvlm.errors import OptionError
from parallelvlm.messages import Conversation
from parallelvlm.models import PromptLayout
from parallelvlm.models.fitting import Limit, ScaledVideo, scale_to_fit
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.models.template import Message
from parallelvlm.options import FrameOptions, GenerationOptions, RedundancyOptions
from parallelvlm.stats import Monitor, OnProgress
from parallelvlm.video import Reindexed, Video, VideoFile, open_video
from parallelvlm.video.frames import fingerprint
from parallelvlm.video.load import read_picture, read_video, reading_frames
from parallelvlm.video.sequence import is_sequence
from parallelvlm.video.source import Source
from parallelvlm.vision.frame_cache import frame_key
from parallelvlm.vision.redundancy import changing_frames

MARKUP = 32  # tokens: more than a template puts around a frame or a piece of text


def default_frames(device: torch.device) -> int:
    return 8 if device.type == "cpu" else 32


class OpenVideo:
    """The chosen frames of one video. Those of a file on disk are read only when they are needed."""

    def __init__(self, engine: Engine, source: Any, options: FrameOptions, must_fit: bool) -> None:
        """With `must_fit`, frames that the context has no room for are refused before they are read."""
        self._engine, self._must_fit = engine, must_fit
        self._choose(source, options)

    def _choose(self, source: Any, options: FrameOptions) -> None:
        with reading_frames():
            self._video, self.identity = self._open(source, options)
        self._file, self.options = self._video if isinstance(self._video, VideoFile) else None, options
        known = self._engine.prefixes.frame_sources.get(self.identity)
        self.frames = known if known and known.is_loaded else self._engine.target.frame_source(self._video)

    def scale(self, max_pixels: int) -> None:
        """As if it had been opened with this option."""
        if self._file:
            self._choose(self._file.source, replace(self.options, max_pixels=max_pixels))
        else:
            self._choose(self._video, FrameOptions(max_pixels=max_pixels))

    def settle(self) -> None:
        """Once its size is final, it takes what it cannot read later, and lets go of the caller's frames."""
        if not (self._file and isinstance(self._file.source.place, Path)) or self._file.source.is_array:
            self.load()  # a caller may well write the next frames to the same place
        if not self.identity:
            frames = self.frames
            self.identity = (frame_key(frames.pictures, frames.size), tuple(frames.timestamps), frames.duration)
        self._engine.prefixes.frame_sources.setdefault(self.identity, self.frames)
        del self._video

    def _open(self, source: Any, options: FrameOptions) -> tuple[Video | VideoFile, Hashable]:
        """The chosen frames, and what tells them from any others. For a file object, only reading them can."""
        if not isinstance(source, Video | list | tuple):
            options = options.with_default_count(default_frames(self._engine.target.stack.device))
        if isinstance(source, Video) or is_sequence(source):
            video = read_video(source, options)
            return video, fingerprint(video)
        file = source if isinstance(source, Source | VideoFile) else Source(source)
        opened, identity = open_video(file, options), (file.source if isinstance(file, VideoFile) else file).identity
        return opened, (identity, options) if identity else None

    def load(self) -> FrameSource:
        """Reads the frames now, after which their file or array may change or go away."""
        if self._must_fit and not self.frames.is_loaded:
            self._engine.target.template.check_fit(self.frames, "?", None)
        try:
            self.frames.load()
        except Reindexed:
            self.start_over()
        return self.frames

    def start_over(self) -> None:
        """A damaged file had other frames than it promised."""
        if self._file and not self.frames.is_loaded:
            self.frames = self._engine.target.frame_source(self._file)
            self.load()
            if self.identity:
                self._engine.prefixes.frame_sources[self.identity] = self.frames


class VideoSession:
    """The media of a conversation. Requests that it makes share a prefix with any others on the same media."""

    def __init__(
        self, engine: Engine, conversation: Conversation, redundancy: RedundancyOptions, prompt: Sequence[Message]
    ) -> None:
        """`prompt` is the longest that is known to be coming. Frames are scaled down if it would not fit."""
        if redundancy.lossy and (len(conversation.videos) != 1 or conversation.images):
            raise OptionError(f"{redundancy.lossy[0]} needs a prompt with exactly one video, and no image")
        self.engine, self._redundancy, self._holds_prefix = engine, redundancy, False
        must_fit = not redundancy.skip_static  # else there is no telling yet how many frames the prompt will have
        self._videos = [OpenVideo(engine, *video, must_fit) for video in conversation.videos]
        self._images = [read_picture(source, options.max_pixels) for source, options in conversation.images]
        if must_fit and engine.target.family.size_shapes_prompt:
            self._fit(prompt)
        for video in self._videos:
            video.settle()
        own = object() if engine.target.hooks else None  # a hook may do something else for the next call
        self._identity = (own, redundancy, *(video.identity for video in self._videos), frame_key(self._images, (0, 0)))

    def _fit(self, prompt: Sequence[Message]) -> None:
        engine, free = self.engine, [video for video in self._videos if video.options.max_pixels is None]
        if not free or self._surely_fits(prompt):
            return

        @cache
        def tokens_at(max_pixels: int | None) -> int:
            shapes = [ScaledVideo.of(video.frames, max_pixels if video in free else None) for video in self._videos]
            return len(engine.target.template.prompt(prompt, shapes, list(map(Image.fromarray, self._images))).ids)

        limits = [Limit.of_context(engine.target.family), Limit.of_memory(engine.longest_prompt(tokens_at(None)))]
        if scaling := scale_to_fit(tokens_at, max(math.prod(video.frames.size) for video in free), limits):
            warnings.warn(f"{scaling}; set max_pixels or num_frames to choose for yourself", stacklevel=2)
            for video in free:
                video.scale(scaling.max_pixels)

    def _surely_fits(self, prompt: Sequence[Message]) -> bool:
        """By a bound on its tokens. Counting them would double the wait for a question about a cached video."""
        family, sources = self.engine.target.family, [video.frames for video in self._videos]
        patch, merge, _ = family.geometry
        bound = sum(len(part.get("text", "").encode()) + MARKUP for message in prompt for part in message["content"])
        for source in sources:
            frames = -(-len(source.timestamps) // family.pictures_per_frame)
            bound += frames * (math.prod(source.model_size) // (patch * merge) ** 2 + MARKUP)
        return not self._images and bound < min(family.context, self.engine.longest_prompt(bound)) / 2

    def load(self) -> list[FrameSource]:
        return [video.load() for video in self._videos]

    def hold_prefix(self) -> None:
        """From its next request on, the prefix stays for as long as this object does, whatever the cache's bound."""
        self._holds_prefix = True

    @cached_property
    def _changing_frames(self) -> list[int]:
        return changing_frames(self.load()[0].pictures, self.engine.target.family.pictures_per_frame)

    def lay_out(self, messages: Sequence[Message], monitor: Monitor) -> tuple[list[int], PromptLayout]:
        with monitor.span("target", "read"):
            if self._redundancy.skip_static:
                return self.engine.target.lay_out_some(messages, self.load()[0], self._changing_frames)
            return self.engine.target.lay_out(messages, [video.frames for video in self._videos], self._images)

    def request(self, ids: list[int], layout: PromptLayout, options: GenerationOptions, monitor: Monitor) -> Request:
        """Checks the options against the prompt. `ids` are those of `lay_out`, with any text after them."""
        sampler = self.engine.sampler(ids, options)
        key = (self._identity, self.engine.adapter_state, layout.ids[: layout.end].numpy().tobytes())
        if self._holds_prefix:
            weakref.finalize(self, self.engine.prefixes.release, self.engine.prefixes.acquire(key))
            self._holds_prefix = False
        return Request(layout, ids, sampler, sampler, monitor, key, self._redundancy)

    def call(
        self,
        messages: Sequence[Message],
        options: GenerationOptions,
        monitor: Monitor,
        on_progress: OnProgress | None = None,
        later_ids: Sequence[int] = (),
    ) -> Call:
        """An answer to `messages`, or to `later_ids` after them."""
        make = partial(self._request_for, messages, later_ids, options, monitor)

        def remake() -> Request:
            self.start_over()
            return make()

        return Call(self.engine, make(), on_progress, remake)

    def _request_for(
        self, messages: Sequence[Message], later_ids: Sequence[int], options: GenerationOptions, monitor: Monitor
    ) -> Request:
        ids, layout = self.lay_out(messages, monitor)
        return self.request([*ids, *later_ids], layout, options, monitor)

    def start_over(self) -> None:
        for video in self._videos:
            video.start_over()
