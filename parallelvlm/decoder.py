"""`VideoSpecDecoder`: checks what the caller asks for, and hands it to the engine."""

import copy
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, overload

import torch

from parallelvlm.chat import Chat, History, read_history
from parallelvlm.draft_models import DraftModels, open_draft_models
from parallelvlm.engine.core import Engine
from parallelvlm.errors import OptionError
from parallelvlm.locating.locator import head_for, locate
from parallelvlm.locating.shapes import Location, ShapeOptions
from parallelvlm.models import Vlm
from parallelvlm.models.loading import Checkpoint, DeviceMap, choose_device, choose_dtype
from parallelvlm.options import (
    DEFAULT_MODEL,
    PRECISIONS,
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    RedundancyOptions,
    check_choice,
    check_number,
    check_text,
)
from parallelvlm.session import VideoSession
from parallelvlm.stats import Answer, Monitor, OnProgress
from parallelvlm.stream import Deliver, Pieces, Stream, drain
from parallelvlm.video import Video, VideoSource

PREFILL_CACHE_MB = 2048
Device = str | torch.device


class VideoSpecDecoder:
    """Answers questions about videos as the model's own `generate` would, only faster. docs/api.md is the reference.

    It can be used from several threads. A model that is passed in is left as it is.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        drafter: str = "auto",
        draft_model: Any = None,
        keep_ratio: float = 0.1,
        *,
        selector: str = "uv",
        draft_size: int | None = None,
        schedule: str = "auto",
        draft_device: Device | None = None,
        prefill_cache_mb: float = PREFILL_CACHE_MB,
        precision: str = "exact",
    ) -> None:
        options = DraftOptions(drafter, keep_ratio, selector, draft_size, schedule)
        cache_bytes, target = _cache_bytes(prefill_cache_mb), Vlm(model, processor, precision=precision)
        load = open_draft_models(Checkpoint.of(target), drafter, draft_model, draft_device, DraftModels())
        self._engine = Engine(target, load(target), options, cache_bytes)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | Checkpoint = DEFAULT_MODEL,
        drafter: str = "auto",
        draft_model: Any = None,
        keep_ratio: float = 0.1,
        device: Device = "auto",
        dtype: str | torch.dtype = "auto",
        *,
        selector: str = "uv",
        draft_size: int | None = None,
        schedule: str = "auto",
        draft_device: Device | None = None,
        prefill_cache_mb: float = PREFILL_CACHE_MB,
        device_map: DeviceMap = None,
        tensor_parallel: bool = False,
        precision: str = "exact",
    ) -> "VideoSpecDecoder":
        """Loads `model`, a hub id or a folder."""
        if (device != "auto") + (device_map is not None) + bool(tensor_parallel) > 1:
            raise OptionError("give only one of device, device_map and tensor_parallel")
        options = DraftOptions(drafter, keep_ratio, selector, draft_size, schedule)
        decoder = cls.__new__(cls)
        check_choice("precision", precision, PRECISIONS)
        cache_bytes, place = _cache_bytes(prefill_cache_mb), choose_device(device)
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
        load = open_draft_models(checkpoint, drafter, draft_model, draft_device, DraftModels())
        target = checkpoint.load(
            place, choose_dtype(dtype, place, checkpoint.family.config), device_map, tensor_parallel, precision
        )
        decoder._engine = Engine(target, load(target), options, cache_bytes)
        return decoder

    def with_drafter(
        self, drafter: str, draft_model: Any = None, *, draft_device: Device | None = None, **options: Any
    ) -> "VideoSpecDecoder":
        """Another decoder on the same weights. `keep_ratio`, `selector`, `draft_size` and `schedule` carry over."""
        engine = self._engine
        try:
            changed = replace(engine.options, drafter=drafter, **options)
        except TypeError as error:
            raise OptionError(f"with_drafter does not take {' and '.join(options)}") from error
        load = open_draft_models(Checkpoint.of(engine.target), drafter, draft_model, draft_device, engine.models)
        other = copy.copy(self)
        other._engine = Engine(engine.target, load(engine.target), changed, engine.cache.limit)
        return other

    @property
    def processor(self) -> Any:
        return self._engine.target.processor

    @overload
    def generate(self, video: VideoSource | Video, question: str, **options: Any) -> Answer: ...
    @overload
    def generate(
        self, video: VideoSource | Video, question: list[str] | tuple[str, ...], **options: Any
    ) -> list[Answer]: ...

    def generate(
        self, video: VideoSource | Video, question: str | list[str] | tuple[str, ...], **options: Any
    ) -> Answer | list[Answer]:
        """Takes the options of `stream`. A list of questions gets a list of independent answers from one prefill."""
        if not isinstance(question, list | tuple):
            return drain(self.stream(video, question, **options))
        for each in question:
            check_text("question", each)
        on_progress = options.pop("on_progress", None)
        system, frames, redundancy = (
            options.pop("system", None),
            _pop(options, FrameOptions),
            _pop(options, RedundancyOptions),
        )
        checked, subject = GenerationOptions.named(options), self._subject(video, frames, system, redundancy)
        subject.load()
        for each in question:  # one that is too long is refused before any is answered
            subject.ask(each, checked, Monitor())
        try:
            return [drain(Stream(subject.ask(each, checked, Monitor(on_progress)))) for each in question]
        finally:
            subject.release()

    def stream(
        self,
        video: VideoSource | Video,
        question: str,
        *,
        num_frames: int | None = None,
        fps: float | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
        max_pixels: int | None = None,
        reader: str = "pyav",
        skip_static: bool = False,
        video_pruning_rate: float | None = None,
        system: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Stream:
        """The answer in pieces. `options` are transformers' generation options, and `seed`."""
        check_text("question", question)
        checked, monitor = GenerationOptions.named(options), Monitor(on_progress)
        frames = FrameOptions(num_frames, fps, start, end, max_pixels, reader)
        with monitor.span("target", "read"):
            subject = self._subject(video, frames, system, RedundancyOptions(skip_static, video_pruning_rate))
        work = subject.ask(question, checked, monitor)

        def write(deliver: Deliver) -> Pieces:
            try:
                yield from work(deliver)
            finally:
                subject.release()

        return Stream(write)

    def chat(
        self,
        video: VideoSource | Video,
        *,
        num_frames: int | None = None,
        fps: float | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
        max_pixels: int | None = None,
        reader: str = "pyav",
        skip_static: bool = False,
        video_pruning_rate: float | None = None,
        system: str | None = None,
        history: History | None = None,
    ) -> Chat:
        """Starts a conversation, or resumes the one in `history`."""
        turns = read_history(history or ())
        frames = FrameOptions(num_frames, fps, start, end, max_pixels, reader)
        subject = self._subject(video, frames, system, RedundancyOptions(skip_static, video_pruning_rate))
        subject.load()
        return Chat(subject, self._engine.target.template, turns)

    def locate(
        self,
        video: VideoSource | Video,
        query: str,
        shape: str = "box",
        *,
        points: int = 10,
        dimensions: int = 2,
        one_pass: bool = False,
        guard: float = 0.9,
        num_frames: int | None = None,
        fps: float | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
        max_pixels: int | None = None,
        reader: str = "pyav",
        system: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Location:
        """The box or the path of what `query` names. `one_pass` is lossy; docs/locating.md is the reference."""
        check_text("query", query)
        options, monitor = ShapeOptions(shape, points, dimensions, one_pass, guard), Monitor(on_progress)
        frames, head = FrameOptions(num_frames, fps, start, end, max_pixels, reader), head_for(self._engine, options)
        with monitor.span("target", "read"):
            subject = self._subject(video, frames.with_default_count(head.num_frames) if head else frames, system)
        return locate(self._engine, subject, query, options, monitor)

    def generate_from_inputs(
        self,
        inputs: Mapping[str, Any],
        *,
        video_pruning_rate: float | None = None,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Answer:
        """Stands in for `model.generate(**inputs)` on one prompt. Nothing is reused from other calls."""
        engine, checked, monitor = self._engine, GenerationOptions.named(options), Monitor(on_progress)
        layout = engine.target.layout_from_inputs(inputs)
        ids, scene = layout.ids.tolist(), engine.scene(layout, RedundancyOptions(False, video_pruning_rate))
        return drain(Stream(partial(engine.answer, scene, ids, engine.sampler(ids, checked), monitor)))

    def _subject(
        self,
        video: VideoSource | Video,
        frames: FrameOptions,
        system: str | None,
        redundancy: RedundancyOptions | None = None,
    ) -> VideoSession:
        return VideoSession(self._engine, video, frames, redundancy or RedundancyOptions(), system)


def _pop(options: dict[str, Any], kind: type[Any]) -> Any:
    """Takes an options class's fields out of `options`."""
    return kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})


def _cache_bytes(megabytes: float) -> float:
    check_number("prefill_cache_mb", megabytes, zero=True)
    return megabytes * 2**20
