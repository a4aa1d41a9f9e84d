"""What is said in an upload. The command chooses the model, and a visitor can add only a subtitle file."""

from dataclasses import replace

from parallelvlm.demos import uploads
from parallelvlm.demos.job import Job
from parallelvlm.demos.settings import OFF, Settings
from parallelvlm.errors import OptionError
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech import Transcript
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.speech.written import checked_language
from parallelvlm.video.cancelling import cancelled_by

MAX_SUBTITLE_MB = 4  # a film's subtitles take about a twentieth of that


class Listener:
    def __init__(self, transcriber: Transcriber, options: SpeechOptions, max_seconds: float) -> None:
        self.options = options
        # Gradio puts all visitors' files of equal content in one folder, so a file beside an upload may be anyone's.
        self._transcriber = transcriber.limited(may_read=lambda _: False, max_seconds=max_seconds)
        checked_language(options)
        if options.speech_model:  # a model that is named must load
            self._transcriber.load(options)

    @property
    def is_offered(self) -> bool:
        return self.options.transcript is not None

    def hear(self, job: Job, path: str, settings: Settings) -> Transcript | None:
        """None if speech is turned off. Only a bad subtitle file raises: any other `problem` is the transcript's."""
        if settings.speech == OFF or not self.is_offered:
            return None
        job.report("Listening")
        with cancelled_by(job.stop):
            if settings.subtitles:
                return self._read_subtitles(job, path, settings.subtitles, settings)
            video = uploads.source_of(path)
            try:
                return self._transcriber.transcript(video, self.options, settings.time_range, job.on_progress)
            except OptionError as error:
                return Transcript(problem=f"{error}; set From and To, or add subtitles")

    def _read_subtitles(self, job: Job, path: str, subtitles: str, settings: Settings) -> Transcript:
        file = uploads.existing(subtitles, "subtitle file")
        if file.stat().st_size > MAX_SUBTITLE_MB << 20:
            raise OptionError(f"{file.name} is over {MAX_SUBTITLE_MB} MB, which is too large for subtitles.")
        options = replace(self.options, transcript=file)
        try:
            with uploads.noting_warnings(job, subtitles):
                return self._transcriber.transcript(uploads.source_of(path), options, settings.time_range)
        except OptionError as error:
            raise OptionError(uploads.without_folder(error, subtitles)) from error
