"""From a video and the speech options to its transcript. Nothing is written to disk."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from parallelvlm.answer import Cue, OnProgress, Progress
from parallelvlm.errors import Cancelled, OptionError, ParallelVLMError, VideoError
from parallelvlm.models.hub import Repository
from parallelvlm.options import HubOptions
from parallelvlm.options.speech import DEFAULT_SPEECH_MODEL, SpeechOptions
from parallelvlm.runtime.lru import LruCache
from parallelvlm.speech.transcript import Stretch, Transcript
from parallelvlm.speech.written import checked_language, has_container, written_transcript
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.source import Source

if TYPE_CHECKING:  # they import PyAV, which a decoder does without until it opens a file
    from parallelvlm.speech.voice import VoiceDetector, Window
    from parallelvlm.speech.whisper import Whisper
    from parallelvlm.video.sound import Sound, SoundTrack

BATCH = 8  # windows
REMEMBERED_BYTES = 1 << 26
SILENCE = 1e-4  # of full scale
WHOLE: Stretch = (0, math.inf)


class NoSpeechModel(ParallelVLMError):
    """The default speech model cannot be loaded, as when offline."""


class Transcriber:
    """Loads a speech model when it first hears speech, and remembers what it has transcribed. Threads can share it."""

    def __init__(self, device: torch.device, hub: HubOptions | None = None) -> None:
        self._device, self._hub = device, (hub or HubOptions()).at()
        self._may_read: Callable[[Path], bool] = lambda _: True
        self._max_seconds = math.inf
        self._whisper: Whisper | None = None
        self._remembered, self._lock = LruCache(REMEMBERED_BYTES), threading.Lock()

    def limited(self, may_read: Callable[[Path], bool], max_seconds: float) -> "Transcriber":
        """Another, which reads only the sidecars that `may_read` allows, and refuses to transcribe a longer sound."""
        other = Transcriber(self._device, self._hub)
        other._may_read, other._max_seconds = may_read, max_seconds
        return other

    def transcript(
        self,
        video: Source | None,
        options: SpeechOptions,
        stretch: Stretch = WHOLE,
        on_progress: OnProgress | None = None,
        salt: str | None = None,
    ) -> Transcript:
        """What is said in that stretch, or why that cannot be had. `video` is None for frames that have no file.

        It raises if a file, a model or a language that the options name cannot be used.
        """
        from parallelvlm.video.container import open_container
        from parallelvlm.video.sound import sound_tracks

        given, language = options.transcript, checked_language(options)
        if given is None:
            return Transcript()
        if isinstance(given, Transcript):  # whoever made it has chosen its stretch
            return given
        if written := written_transcript(video, options, self._may_read):
            return written.between(*stretch)
        if not (video and has_container(video)):
            return Transcript()
        with open_container(video) as container:
            sounds = sound_tracks(container, language)
        if not sounds:
            return Transcript()
        if given == "subtitles":
            return Transcript(
                problem=f"{video.name} has no subtitles" + f" in the language {language}" * bool(language)
            )
        model = os.fspath(options.speech_model or DEFAULT_SPEECH_MODEL)
        key = video.identity and (salt, video.identity, model, language)
        if known := key and (self._remembered.get((key, WHOLE)) or self._remembered.get((key, stretch))):
            return Transcript.between(known, *stretch)
        try:
            heard = Transcript(self._listen(video, sounds, options, stretch, on_progress), model)
        except (NoSpeechModel, VideoError) as error:
            return Transcript(problem=str(error))
        if key:
            self._remembered.put((key, stretch), heard)
        return heard

    def load(self, options: SpeechOptions) -> "Whisper":
        """The options' speech model, which takes the place of any other."""
        from parallelvlm.speech.whisper import Whisper

        repository = Repository.of(options.speech_model or DEFAULT_SPEECH_MODEL, self._hub)
        with self._lock:
            if not self._whisper or self._whisper.name != repository.name:
                try:
                    self._whisper = Whisper(repository, self._device)
                except ParallelVLMError as error:
                    if options.speech_model:
                        raise
                    raise NoSpeechModel(f"there are no subtitles, and no speech model ({error})") from error
            return self._whisper

    @cached_property
    def _detector(self) -> "VoiceDetector":
        from parallelvlm.speech.voice import VoiceDetector

        return VoiceDetector()

    def _listen(
        self,
        video: Source,
        tracks: Sequence["SoundTrack"],
        options: SpeechOptions,
        stretch: Stretch,
        on_progress: OnProgress | None,
    ) -> list[Cue]:
        """To the first track that has speech. A screen recorder may keep the microphone in its second."""
        from parallelvlm.video.sound import read_sound

        start, end = stretch
        failures: list[VideoError] = []
        for track in tracks:
            seconds = max(min(end, track.seconds) - start, 0)
            self._check_length(video, seconds)

            def report(time: float, total: float = seconds) -> None:
                check_cancelled()
                done = max(round(time - start), 0)
                if on_progress and on_progress(Progress("speech", done, max(round(total), done))) is False:
                    raise Cancelled("cancelled during speech")

            try:
                with closing(read_sound(video, track, start, end)) as blocks:
                    cues = self._transcribe(self._windows(video, blocks), options, report)
            except VideoError as error:
                failures.append(error)
                continue
            if cues:
                return cues
        if failures:
            raise failures[0]
        return []

    def _check_length(self, video: Source, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise OptionError(f"{video.name} has more sound to transcribe than the limit of {self._max_seconds:g} s")

    def _windows(self, video: Source, blocks: Iterable["Sound"]) -> Iterator["Window"]:
        def audible() -> Iterator["Sound"]:
            seconds = 0.0
            for block in blocks:
                seconds += block.end - block.start
                self._check_length(video, seconds)  # a header may understate it
                if abs(block.samples).max() > SILENCE:
                    yield block

        return self._detector.windows(audible())

    def _transcribe(
        self, windows: Iterator["Window"], options: SpeechOptions, report: Callable[[float], None]
    ) -> list[Cue]:
        cues, language = list[Cue](), None
        while batch := list(islice(windows, BATCH)):
            if not cues:
                report(0)
            whisper = self.load(options)
            with self._lock:  # which bounds the memory
                check_cancelled()
                language = language or whisper.language_token(checked_language(options), batch)
                cues += whisper.transcribe(batch, language)
            report(batch[-1].sound.end)
        return cues
