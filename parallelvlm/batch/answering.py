"""Keeps a number of jobs running as one batch, and gives each result as soon as it is known."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from parallelvlm import ParallelVLMError, Stream, Video, VideoError, VideoSpecDecoder
from parallelvlm.batch.jobs import Job, Window
from parallelvlm.batch.results import Line
from parallelvlm.console.terminal import optional_fields
from parallelvlm.decoder import transcriber_of
from parallelvlm.options import FrameOptions
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech import Transcript
from parallelvlm.stream import StreamGroup, Update
from parallelvlm.video import VideoFile, open_video
from parallelvlm.video.load import reading_frames
from parallelvlm.video.source import Source


class Answering:
    def __init__(
        self,
        decoder: VideoSpecDecoder,
        frames: FrameOptions,
        speech: SpeechOptions,
        is_windowed: bool,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are the other arguments of `stream`."""
        self._decoder, self._frames, self._is_windowed, self._options = decoder, frames, is_windowed, options
        self._open = lru_cache(1)(self._open_anew)  # so that a video is indexed once for all of its windows
        self._speech, self._hear = speech.with_named_model(), lru_cache(1)(self._hear_anew)

    def _hear_anew(self, path: Path) -> Transcript:
        """Transcribes the whole video at once, since its windows would cut sentences."""
        salt = self._options.get("cache_salt")
        return transcriber_of(self._decoder).transcript(Source(path), self._speech, self._frames.time_range, salt=salt)

    def _open_anew(self, path: Path) -> tuple[Source | VideoFile, float]:
        """What to ask about, and its duration."""
        source = Source(path)
        with reading_frames():
            opened: Video | VideoFile = open_video(source, FrameOptions(1, max_pixels=self._frames.max_pixels))
        return opened if isinstance(opened, VideoFile) and self._frames.reader == "pyav" else source, opened.duration

    def _within(self, window: Window, video: Source | VideoFile) -> FrameOptions:
        """Frames from the middles of its equal parts, if it has enough. Those at its edges are its neighbours' too."""
        start, end = window
        if isinstance(video, VideoFile) and (count := self._frames.num_frames) and count > 1:
            margin = (end - start) / count / 2
            inner = replace(self._frames, start=start + margin, end=end - margin)
            with suppress(VideoError):
                if len(video.choosing(inner).timestamps) == count:
                    return inner
        return replace(self._frames, start=start, end=end)

    def _start(self, job: Job, line: Line) -> Stream:
        video, duration = self._open(job.video)
        frames = self._within(job.window, video) if job.window else self._frames
        if not self._is_windowed:
            line |= {"start": frames.time_range[0], "end": min(frames.time_range[1], duration)}
        asked: dict[str, Any] = {"video": video, **asdict(frames), **self._options}
        if self._speech.transcript is not None:
            asked["transcript"] = self._hear(job.video).between(*job.window or self._frames.time_range)
            asked["max_transcript_tokens"] = self._speech.max_transcript_tokens
        return self._decoder.stream(**asked)

    def run(self, jobs: Iterable[Job], at_once: int, version: Callable[[Job], Line]) -> Iterator[tuple[Job, Line]]:
        waiting, running = deque(jobs), dict[Stream, tuple[Job, Line]]()
        with StreamGroup() as streams:
            while waiting or running:
                if waiting and len(running) < at_once:
                    job = waiting.popleft()
                    start, end = job.window or (None, None)
                    line = {"start": start, "end": end, **version(job)}  # before it is read
                    try:
                        running[stream := self._start(job, line)] = job, line
                        streams.add(stream)
                    except ParallelVLMError as error:
                        yield job, line | {"error": str(error)}
                    continue
                for update in streams.poll():
                    if update.has_ended:
                        job, line = running.pop(update.stream)
                        yield job, line | _result(update)


def _result(update: Update) -> Line:
    if isinstance(update.error, ParallelVLMError):
        return {"error": str(update.error)}
    if update.error:
        raise update.error
    answer = update.stream.answer
    plain = {"text": answer.text, "finish_reason": answer.finish_reason, "frame_times": answer.frame_times}
    return plain | optional_fields(answer)
