"""Frames that are not evenly spaced: looks through a video, and remembers what it found."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallelvlm.answer import OnProgress
from parallelvlm.errors import OptionError
from parallelvlm.models.template import Message
from parallelvlm.options import FrameOptions, ScoringOptions
from parallelvlm.prompts.by_changes import changes_throughout, times_by_changes
from parallelvlm.prompts.by_question import times_by_question
from parallelvlm.prompts.scoring import Scorers
from parallelvlm.runtime.lru import LruCache
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.all_frames import AllFrames, FrameList
from parallelvlm.video.changes import find_stretches
from parallelvlm.video.frames import nearest, sample
from parallelvlm.video.sequence import is_sequence
from parallelvlm.vision.scan import FPS, FrameScores, scan_video

STRETCH_BYTES = 160
LISTED_PIXELS = 512 * 512  # a folder's or a list's frames are read at this size to be embedded
Found = TypeVar("Found")


class Selection(NamedTuple):
    """A way to take any number of a video's frames, so that a prompt can be made to fit without a second scan."""

    frames: AllFrames
    start: float  # of the stretch that they are from
    pictures_per_frame: int
    times: Callable[[int, int], list[float]]  # for at most so many frames of so many pictures each

    def take(self, pictures: int, max_pixels: int | None) -> Video | VideoFile:
        each = min(self.pictures_per_frame, pictures)
        times = self.frames.times[nearest(self.frames.times, self.times(pictures // each, each))]
        distinct = np.unique(times.reshape(-1, each), axis=0)  # at a low frame rate, two times may share a picture
        return self.frames.at(distinct.flatten().tolist(), max_pixels)


class _Remembered(NamedTuple):
    value: Any
    nbytes: int
    source: Any  # if it is known only by its `id`, which no other object may get meanwhile


@dataclass(frozen=True)
class Selector:
    """Selects the frames of one call or one chat, and remembers its scans."""

    cache: LruCache | None = None
    salt: str | None = None  # only calls with the same one share a scan
    scorers: Scorers | None = None
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    on_progress: OnProgress | None = None
    questions: tuple[str, ...] = ()  # the latest, and any one before it
    _found: dict[Hashable, _Remembered] = field(default_factory=dict)

    def asked(self, prompt: Sequence[Message]) -> "Selector":
        """A selector for the questions of this prompt. It shares this one's scans."""
        asked = (message["content"] for message in prompt if message["role"] == "user")
        texts = [text for parts in asked if (text := " ".join(part.get("text", "") for part in parts).strip())]
        return replace(self, questions=tuple(reversed(texts[-2:])))

    def select(
        self, source: Any, even: Video | VideoFile, options: FrameOptions, pictures_per_frame: int
    ) -> Selection | None:
        """None if the `even` frames of `source` are the right ones."""
        frames = _all_frames(source, even, options)
        selection = partial(Selection, frames, options.time_range[0], pictures_per_frame)
        if options.select == "question":
            return selection(partial(times_by_question, self._scores(source, frames, options)))
        find = partial(find_stretches, frames, options)
        stretches = self._once(source, frames, options.time_range, find, lambda found: STRETCH_BYTES * len(found))
        if changes_throughout(stretches):
            return None
        seconds = stretches[-1].end - stretches[0].start
        rate = max(len(even.timestamps) / pictures_per_frame / max(seconds, 1), 1)  # the models' own is one a second
        return selection(partial(times_by_changes, stretches, rate=rate))

    def _scores(self, source: Any, frames: AllFrames, options: FrameOptions) -> list[FrameScores]:
        if not (self.scorers and self.questions):
            raise OptionError('select="question" needs a question')
        start, end = options.time_range

        def scannable() -> Video | VideoFile:
            if isinstance(frames, VideoFile):
                return frames
            numbers = sample(frames.times, FrameOptions(fps=FPS, start=options.start, end=options.end), frames.duration)
            return frames.at(frames.times[numbers].tolist(), LISTED_PIXELS)

        if self.scoring.index is not None:
            index, video = self.scorers.index(self.scoring.index), scannable()
            return [index.frame_scores(video, text, start, end, self.on_progress) for text in self.questions]
        embedder = self.scorers.embedder(self.scoring.frame_model)
        scan = self._once(
            source,
            frames,
            (start, end, str(self.scoring.frame_model)),
            lambda: scan_video(embedder, scannable(), start, end, self.on_progress),
            lambda found: found.vectors.nbytes,
        )
        return [scan.scores(embedder, text) for text in self.questions]

    def _once(
        self, source: Any, frames: AllFrames, what: Hashable, find: Callable[[], Found], size: Callable[[Found], int]
    ) -> Found:
        """A scan is kept for this call, for as long as its file is open, and in the cache if the file can be known."""
        file = frames if isinstance(frames, VideoFile) else None
        identity = file.source.identity if file else None
        key = ("scan", what, self.salt, identity or id(source))
        stores = [self._found, *([file.findings] if file else [])]
        cache = self.cache if identity else None
        remembered = next((store[key] for store in stores if key in store), None) or (cache and cache.get(key))
        if not remembered:
            found = find()
            remembered = _Remembered(found, size(found), None if identity else source)
        for store in stores:
            store[key] = remembered
        if cache:
            cache.put(key, remembered)
        value: Found = remembered.value
        return value


def _all_frames(source: Any, even: Video | VideoFile, options: FrameOptions) -> AllFrames:
    if isinstance(even, VideoFile):
        return even
    if is_sequence(source):
        return FrameList.of_sequence(source, options)
    return FrameList.of_video(source if isinstance(source, Video) else even)  # the second is a still picture
