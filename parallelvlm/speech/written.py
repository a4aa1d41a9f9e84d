"""A transcript that is written down already: given cues, a subtitle file or a track. It needs no model."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from parallelvlm.answer import Cue
from parallelvlm.errors import OptionError
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech.transcript import Transcript
from parallelvlm.video.source import Source

if TYPE_CHECKING:  # it imports PyAV, which a decoder does without until it opens a file
    from parallelvlm.video.subtitle_tracks import SubtitleTrack


def written_transcript(
    video: Source | None, options: SpeechOptions, may_read: Callable[[Path], bool] = bool
) -> Transcript | None:
    """The whole video's, or None if there is none or none was asked for. `may_read` says which sidecars count."""
    from parallelvlm.video.container import open_container
    from parallelvlm.video.sound import sound_tracks
    from parallelvlm.video.subtitle_tracks import SubtitleTrack, embedded, preferred, sidecars

    given, language = options.transcript, checked_language(options)
    if not isinstance(given, str | os.PathLike):
        return None if given is None else _given(given)
    video = video if video and has_container(video) else None
    if path := options.subtitle_file:
        return Transcript(SubtitleTrack(path).read(video), path.name)
    if not video:
        return None
    beside = sidecars(video.place) if isinstance(video.place, Path) else []
    with open_container(video) as container:
        sounds = sound_tracks(container, language)
        tracks = [*(each for each in beside if may_read(Path(str(each.place)))), *embedded(container)]
    return _first_readable(video, preferred(tracks, language, sounds[0].language if sounds else None))


def subtitle_files(video: Path, options: SpeechOptions) -> list[Path]:
    """Those that a transcript of the video may come from."""
    from parallelvlm.video.subtitle_tracks import sidecars

    if options.is_looked_for:
        return [Path(str(track.place)) for track in sidecars(video)]
    return [options.subtitle_file] if options.subtitle_file else []


def checked_language(options: SpeechOptions) -> str | None:
    from parallelvlm.video.languages import language_code

    if (code := language_code(options.language)) is None and options.language:
        raise OptionError(f"language must be a code such as de, or a name such as German; got {options.language!r:.60}")
    return code


def has_container(video: Source) -> bool:
    """An array has none, and nor has a picture that only Pillow reads."""
    from parallelvlm.video.stills import declared_size

    return not (video.is_array or declared_size(video))


def _given(cues: Iterable[Cue]) -> Transcript:
    from parallelvlm.video.subtitles import plain_text

    plain = (Cue(float(start), float(end), plain_text(text)) for start, end, text in cues)
    return Transcript(sorted((cue for cue in plain if cue.text), key=lambda cue: cue.start), "the given cues")


def _first_readable(video: Source, tracks: Iterable["SubtitleTrack"]) -> Transcript | None:
    from parallelvlm.video.subtitle_tracks import is_telemetry

    for track in tracks:
        try:
            if (cues := track.read(video)) and not is_telemetry(cues):
                return Transcript(cues, track.name)
        except OptionError as error:
            warnings.warn(f"{error}; it is not used", stacklevel=1)
    return None
