"""A video's cues, and where they are from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from parallelvlm.answer import Cue

CUE_BYTES = 200  # what Python takes for one, besides its text
Stretch = tuple[float, float]  # from and to, in seconds


@dataclass(frozen=True)
class Transcript:
    """What is said in a video. With no cues and no problem, nothing is. A decoder takes it as `transcript`."""

    cues: Sequence[Cue] = ()
    origin: str = ""  # a subtitle file's name, "the video's subtitles" or the speech model's name; empty with no sound
    problem: str | None = None  # why the words cannot be had

    def __iter__(self) -> Iterator[Cue]:
        return iter(self.cues)

    @property
    def nbytes(self) -> int:
        return CUE_BYTES + sum(CUE_BYTES + len(cue.text) for cue in self.cues)

    def between(self, start: float, end: float) -> "Transcript":
        """The transcript with the cues that reach into that stretch."""
        return replace(
            self, cues=[cue for cue in self.cues if cue.start < end and (cue.end > start or cue.start >= start)]
        )
