"""The public class. docs/search.md is the reference."""

import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from typing_extensions import Unpack

from parallelvlm.answer import OnProgress
from parallelvlm.errors import OptionError
from parallelvlm.index.adding import Added, Adding
from parallelvlm.index.embedders import Embedders, Name
from parallelvlm.index.hits import Hit
from parallelvlm.index.searching import Search
from parallelvlm.index.store import Store
from parallelvlm.index.verifying import verified
from parallelvlm.models.loading import choose_device
from parallelvlm.options import MAX_HITS, HubKeywords, HubOptions, check_integer, check_text
from parallelvlm.options.declaring import check_choice, check_keywords, check_type
from parallelvlm.options.speech import TRANSCRIPT_MODES, SpeechOptions
from parallelvlm.speech.written import checked_language
from parallelvlm.system.folders import find_videos
from parallelvlm.video import VideoFile
from parallelvlm.video.source import Source
from parallelvlm.vision.scan import FrameScores, Scannable, scan_video

if TYPE_CHECKING:
    from parallelvlm.decoder import VideoSpecDecoder

Place = str | os.PathLike[str]


def _path(name: str, given: object) -> Path:
    check_type(name, given, str | os.PathLike, "a path")
    assert isinstance(given, str | os.PathLike)
    if not (spelt := os.fsdecode(given)) or "\0" in spelt:
        raise OptionError(f"{name} must be a path; got {spelt!r}")
    path = Path(os.path.expanduser(spelt)).absolute()  # noqa: PTH111 - Path's raises on "~clip.mp4"
    return path.resolve() if ".." in path.parts else path  # a link keeps its name, and the subtitles beside it


class VideoIndex:
    """The embedded frames and the speech of any number of videos, in a folder. Threads and processes can share one."""

    def __init__(
        self,
        folder: Place,
        *,
        frame_model: Name = None,
        text_model: Name = None,
        device: str | torch.device = "auto",
        create: bool = True,
        **hub: Unpack[HubKeywords],
    ) -> None:
        """The models are a SigLIP and a sentence-transformers model. They default to those that it was made with."""
        check_keywords(hub, HubKeywords)
        if hub.get("revision"):
            raise OptionError("revision is not supported, since an index has two models; give a model's folder")
        place, options = choose_device(device), HubOptions(**hub)
        self.folder = _path("the index's folder", folder)
        self._store = Store(self.folder, create)
        self._embedders = Embedders(self._store, frame_model, text_model, place, options)

    def __repr__(self) -> str:
        return f"VideoIndex({str(self.folder)!r})"

    @property
    def videos(self) -> list[Path]:
        """The files that have been added, whether or not they are there now."""
        return self._store.catalog.files()

    def add(
        self,
        *videos: Place | Iterable[Place],
        transcript: str | None = "auto",
        language: str | None = None,
        speech_model: Name = None,
        on_progress: OnProgress | None = None,
    ) -> Added:
        """Indexes what is new or changed in those files and folders. A file that cannot be read gives a warning."""
        check_choice("transcript", "none" if transcript is None else transcript, TRANSCRIPT_MODES)
        speech = SpeechOptions(transcript, language, speech_model)
        checked_language(speech)
        lists = (each if isinstance(each, Iterable) and not isinstance(each, str) else [each] for each in videos)
        paths = find_videos([_path("a video", each) for given in lists for each in given], [self.folder])
        self._embedders.check_given()
        return Adding(self._store, self._embedders, speech, on_progress).run(paths)

    def search(self, query: str, top: int = 5, *, verify: "VideoSpecDecoder | None" = None) -> list[Hit]:
        """The stretches that best show or mention the query. With `verify`, that decoder judges and reorders them."""
        check_text("the query", query)
        check_integer("top", top, 1, MAX_HITS)
        if verify is not None and not hasattr(verify, "generate_batch"):
            raise OptionError(f"verify must be a VideoSpecDecoder, not {type(verify).__name__}")
        if not len(self._store.frames):
            return []
        hits = Search(self._store, self._embedders, query).best(top)
        return verified(verify, query, hits) if verify and hits else hits

    def prune(self) -> list[Path]:
        """Forgets the files that are not there now, also on a drive that is unplugged, and returns them."""
        gone = [path for path in self.videos if _is_gone(path)]
        self._store.catalog.unlink(gone)
        self._store.delete_unlinked()
        self._store.free_space()
        return gone

    def frame_scores(
        self,
        video: Place | Scannable,
        text: str,
        start: float = 0,
        end: float = math.inf,
        on_progress: OnProgress | None = None,
    ) -> FrameScores:
        """How well each frame of one video fits the text. A video that is not indexed as it is now gets scanned."""
        check_text("the text", text)
        video = Source(video) if isinstance(video, str | os.PathLike) else video
        source = video.source if isinstance(video, VideoFile) else video
        path = source.place if isinstance(source, Source) and isinstance(source.place, Path) else None
        digest = self._store.digests.of([path])[0] if path else None
        entry = self._store.catalog.entry_with(digest) if digest else None
        embedder = self._embedders.frames
        if not (entry and entry.is_scanned):
            problem = f"{path or 'the video'} is not in {self.folder}, or has changed since it was added"
            warnings.warn(f"{problem}, so it is scanned now", stacklevel=2)
            return scan_video(embedder, video, start, end, on_progress).scores(embedder, text)
        times, ends, scores, vectors = self._store.frames.of_video(entry.id, embedder.width).scores(embedder, text)
        inside = (times <= end) & ((ends > start) | (times >= start))
        times, ends = times[inside].clip(start, end), ends[inside].clip(start, end)
        return FrameScores(times, ends, scores[inside], vectors[inside])


def _is_gone(path: Path) -> bool:
    """One that is only out of reach, as without permission, is not."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
