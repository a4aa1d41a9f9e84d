"""A video as `ask --server` names it and sends it. PyAV is imported only if a subtitle file has to be read."""

import base64
import glob
import hashlib
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from parallelvlm.errors import OptionError
from parallelvlm.options.speech import SpeechOptions

if TYPE_CHECKING:
    from parallelvlm.speech import Transcript

OPENING_BYTES = 1 << 20


class Upload:
    def __init__(self, given: str | None) -> None:
        """`given` is a path, "-" for stdin, or None for the rendered sample."""
        self.path, self._held = None, b""
        if given is None:
            from parallelvlm.video.render import sample_clip

            self._held = sample_clip().getvalue()
        elif given == "-":
            if sys.stdin.isatty():
                raise OptionError("the video - is read from a pipe or a redirected file")
            self._held = sys.stdin.buffer.read()
        else:
            self.path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on "~clip.mp4"
            if not os.path.isfile(self.path):  # noqa: PTH113 - Path's raises on long names
                from parallelvlm.video.source import Source

                Source(given)  # it says what is wrong
        self.name = str(self.path or "the video")

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path else len(self._held)

    @property
    def uuid(self) -> str:
        """It changes with the file, and cannot be guessed without it. Hashing a whole video would take seconds."""
        if not self.path:
            return hashlib.sha256(self._held).hexdigest()
        with self.path.open("rb") as file:
            status, opening = os.fstat(file.fileno()), file.read(OPENING_BYTES)
        version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return hashlib.sha256(repr(version).encode() + opening).hexdigest()

    def data_url(self) -> str:
        return "data:;base64," + base64.b64encode(self.path.read_bytes() if self.path else self._held).decode()

    def subtitles(self, speech: SpeechOptions) -> "Transcript | None":
        """Those of a file that is named or lies beside the video, which the server does not get."""
        if not (speech.subtitle_file or (speech.is_looked_for and self._has_namesakes())):
            return None
        from parallelvlm.speech.written import written_transcript
        from parallelvlm.video.source import Source

        return written_transcript(Source(self.path or io.BytesIO(self._held)), speech)

    def _has_namesakes(self) -> bool:
        path = self.path
        return path is not None and any(other != path for other in path.parent.glob(f"{glob.escape(path.stem)}.*"))
