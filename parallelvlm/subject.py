"""A video that is being asked about: finds its prefill on the shelf, or makes one."""

from collections.abc import Callable, Hashable, Sequence

import torch

from parallelvlm.engine import Engine
from parallelvlm.models import Footage
from parallelvlm.options import FrameOptions, GenerationOptions, check_text
from parallelvlm.scene import Scene, Shelf
from parallelvlm.stats import Monitor
from parallelvlm.stream import Deliver, Pieces
from parallelvlm.video import Reindexed, Video, VideoFile, VideoSource, open_video
from parallelvlm.video.frames import fingerprint, subsample
from parallelvlm.video.source import Source


def default_frames(device: torch.device) -> int:
    return 8 if device.type == "cpu" else 32


class Subject:
    def __init__(
        self, engine: Engine, shelf: Shelf, source: VideoSource | Video, frames: FrameOptions, system: str | None
    ) -> None:
        if system is not None and system != "":
            check_text("system", system)
        self._engine, self._shelf, self._system = engine, shelf, system
        self._scene: Scene | None = None
        self._video: Video | VideoFile
        identity: Hashable = None
        if isinstance(source, Video):
            self._video = subsample(source, frames)
        else:
            file = source if isinstance(source, Source) else Source(source)
            frames = frames.with_default_count(default_frames(engine.target.stack.device))
            self._video, identity = open_video(file, frames), file.identity and (file.identity, frames)
        self._key = (identity or fingerprint(self.load()), system)

    def load(self) -> Video:
        """Decodes the frames now, after which the file may go away."""
        if isinstance(self._video, VideoFile):
            self._engine.target.template.check_fit(self._video, "?", self._system)
            self._video = self._video.load()
        return self._video

    def footage(self, question: str, monitor: Monitor) -> Footage:
        with monitor.span("target", "read"):
            return self._engine.target.footage(self._video, question, self._system)

    def scene(self, footage: Footage, ids: list[int]) -> Scene:
        """The video's prefill if there is one, else an empty scene. It is held until `release`."""
        scene = self._scene or self._shelf.take(self._key)
        if not (scene and scene.prefilled and scene.held[: footage.end] == ids[: footage.end]):
            scene = self._engine.scene(footage)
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
        """Leaves the prefill on the shelf for the next question about this video."""
        scene, self._scene = self._scene, None
        if scene:
            self._shelf.put(self._key, scene)
