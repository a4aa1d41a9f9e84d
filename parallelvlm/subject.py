"""A video that is being asked about: finds its prefill in the engine's cache, or makes one."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch

from parallelvlm.engine import Engine
from parallelvlm.models import Footage
from parallelvlm.options import FrameOptions, GenerationOptions, RedundancyOptions, check_text
from parallelvlm.scene import Scene
from parallelvlm.stats import Monitor
from parallelvlm.stream import Deliver, Pieces
from parallelvlm.video import Reindexed, Video, VideoFile, VideoSource, open_video
from parallelvlm.video.frames import fingerprint, subsample
from parallelvlm.video.source import Source
from parallelvlm.vision.redundancy import changing_frames


def default_frames(device: torch.device) -> int:
    return 8 if device.type == "cpu" else 32


class Subject:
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
        self._scene: Scene | None = None
        self._video: Video | VideoFile
        identity: Hashable = None
        if isinstance(source, Video):
            self._video = subsample(source, frames)
        else:
            file = source if isinstance(source, Source | VideoFile) else Source(source)
            frames = frames.with_default_count(default_frames(engine.target.stack.device))
            self._video, identity = open_video(file, frames), file.identity and (file.identity, frames)
        self._key = (identity or fingerprint(self.load()), redundancy, system)

    def load(self) -> Video:
        """Decodes the frames now, after which the file may go away."""
        if isinstance(self._video, VideoFile):
            if not self._redundancy.skip_static:  # else there is no telling yet how many frames the prompt will have
                self._engine.target.template.check_fit(self._video, "?", self._system)
            self._video = self._video.load()
        return self._video

    @cached_property
    def _changing_frames(self) -> list[int]:
        return changing_frames(self.load().frames, self._engine.target.family.pictures_per_frame)

    def footage(self, question: str, monitor: Monitor) -> Footage:
        with monitor.span("target", "read"):
            if self._redundancy.skip_static:
                return self._engine.target.footage_of_some(self.load(), self._changing_frames, question, self._system)
            return self._engine.target.footage(self._video, question, self._system)

    def scene(self, footage: Footage, ids: list[int]) -> Scene:
        """The video's prefill if there is one, else an empty scene. It is held until `release`."""
        scene: Scene | None = self._scene or self._engine.cache.take(self._key)
        if not (scene and scene.holds_video_of(ids)):
            scene = self._engine.scene(footage, self._redundancy)
        self._scene = scene
        return scene

    def ask(
        self, question: str, options: GenerationOptions, monitor: Monitor, later_turns: Sequence[int] = ()
    ) -> Callable[[Deliver], Pieces]:
        """Checks the request now, and returns the work. `question` is the first of the conversation."""
        engine = self._engine
        footage = self.footage(question, monitor)
        ids = [*footage.ids.tolist(), *later_turns]
        sampler = engine.sampler(ids, options)

        def write(deliver: Deliver) -> Pieces:
            try:
                yield from engine.answer(self.scene(footage, ids), ids, sampler, monitor, deliver)
            except Reindexed:  # a damaged file had other frames than it promised; no text has been given out yet
                self.load()
                yield from self.ask(question, options, monitor, later_turns)(deliver)

        return write

    def release(self) -> None:
        """Leaves the prefill in the engine's cache for the next question about this video."""
        scene, self._scene = self._scene, None
        if scene and scene.prefilled:
            self._engine.cache.put(self._key, scene)
