"""A video that is being asked about: finds its prefill in the engine's cache, or makes one."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch

from parallelvlm.engine.core import Engine
from parallelvlm.engine.prefix import Prefix
from parallelvlm.models import PromptLayout
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.models.template import VideoShape
from parallelvlm.options import FrameOptions, GenerationOptions, RedundancyOptions, check_text
from parallelvlm.stats import Monitor
from parallelvlm.stream import Deliver, Pieces
from parallelvlm.video import Reindexed, Video, VideoFile, VideoSource, open_video
from parallelvlm.video.frames import fingerprint, subsample
from parallelvlm.video.load import reading_frames
from parallelvlm.video.source import Source
from parallelvlm.vision.redundancy import changing_frames


def default_frames(device: torch.device) -> int:
    return 8 if device.type == "cpu" else 32


class VideoSession:
    def __init__(
        self,
        engine: Engine,
        source: VideoSource | Video,
        frames: FrameOptions,
        redundancy: RedundancyOptions,
        system: str | None,
    ) -> None:
        if system is not None and system != "":
            check_text("system", system)
        self._engine, self._redundancy, self._system = engine, redundancy, system
        self._scene: Prefix | None = None
        with reading_frames():
            video, identity = self._open(source, frames)
            self._key = (identity, redundancy, system)
            known: Prefix | None = engine.cache.get(self._key)
        self._file = video if isinstance(video, VideoFile) else None
        self._frames = (known and known.frames) or engine.target.frame_source(video)
        if not self._file or self._file.source.is_array:  # a caller may well write the next frames to the same place
            self.load()

    def _open(self, source: VideoSource | Video, frames: FrameOptions) -> tuple[Video | VideoFile, Hashable]:
        """The chosen frames, and what tells them from any others."""
        if isinstance(source, Video):
            video = subsample(source, frames)
            return video, fingerprint(video)
        file = source if isinstance(source, Source | VideoFile) else Source(source)
        frames = frames.with_default_count(default_frames(self._engine.target.stack.device))
        opened, identity = open_video(file, frames), (file.source if isinstance(file, VideoFile) else file).identity
        if identity:
            return opened, (identity, frames)
        if isinstance(opened, VideoFile):
            self._check_fit(opened)
            opened = opened.load()
        return opened, fingerprint(opened)

    def _check_fit(self, video: VideoShape) -> None:
        if not self._redundancy.skip_static:  # else there is no telling yet how many frames the prompt will have
            self._engine.target.template.check_fit(video, "?", self._system)

    def load(self) -> FrameSource:
        """Reads the frames now, after which their file or array may change or go away."""
        if not self._frames.is_loaded:
            self._check_fit(self._frames)
        try:
            self._frames.load()
        except Reindexed:
            self._start_over()
        return self._frames

    def _start_over(self) -> None:
        """A damaged file had other frames than it promised."""
        assert self._file
        self._frames = self._engine.target.frame_source(self._file)
        self.load()

    @cached_property
    def _changing_frames(self) -> list[int]:
        return changing_frames(self.load().pictures, self._engine.target.family.pictures_per_frame)

    def layout(self, question: str, monitor: Monitor) -> PromptLayout:
        with monitor.span("target", "read"):
            if self._redundancy.skip_static:
                return self._engine.target.layout_of_some(self.load(), self._changing_frames, question, self._system)
            return self._engine.target.layout(self._frames, question, self._system)

    def scene(self, layout: PromptLayout, ids: list[int]) -> Prefix:
        """The video's prefill if there is one, else an empty scene. It is held until `release`."""
        scene: Prefix | None = self._scene or self._engine.cache.take(self._key)
        if not (scene and scene.holds_video_of(ids)):
            scene = self._engine.scene(layout, self._redundancy)
            scene.frames = self._frames
        self._scene = scene
        return scene

    def ask(
        self, question: str, options: GenerationOptions, monitor: Monitor, later_turns: Sequence[int] = ()
    ) -> Callable[[Deliver], Pieces]:
        """Checks the request now, and returns the work. `question` is the first of the conversation."""
        engine = self._engine
        layout = self.layout(question, monitor)
        ids = [*layout.ids.tolist(), *later_turns]
        sampler = engine.sampler(ids, options)

        def write(deliver: Deliver) -> Pieces:
            try:
                yield from engine.answer(self.scene(layout, ids), ids, sampler, monitor, deliver)
            except Reindexed:  # no text has been given out yet
                self._start_over()
                yield from self.ask(question, options, monitor, later_turns)(deliver)

        return write

    def release(self) -> None:
        """Leaves the prefill in the engine's cache for the next question about this video."""
        scene, self._scene = self._scene, None
        if scene and scene.prefilled:
            self._engine.cache.put(self._key, scene)
