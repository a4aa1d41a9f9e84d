"""Index the frames and the speech of videos, for `search`."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parallelvlm.answer import OnProgress, Progress
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, progress_bar, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.options import FRAME_EMBEDDER, TEXT_EMBEDDER, HubOptions
from parallelvlm.options.speech import TRANSCRIPT_MODES, SpeechOptions
from parallelvlm.system.folders import find_videos
from parallelvlm.system.times import clock

STAGES = {"scan": "frames", "speech": "speech"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("videos", nargs="*", type=Path, metavar="VIDEO", help="a file, or a folder to search with its subfolders")
    add("--out", type=Path, required=True, metavar="FOLDER", help="the index; only what is new or changed is read")
    add("--prune", action="store_true", help="then forget the files that are gone, also those of an unplugged drive")
    group = parser.add_argument_group("speech")
    meaning = "auto takes subtitles, or else transcribes the sound (default: auto)"
    group.add_argument("--transcript", choices=TRANSCRIPT_MODES, default="auto", help=meaning)
    shared.add_flags(group, SpeechOptions, only=["language", "speech_model"])
    group = parser.add_argument_group("models, which an index remembers")
    group.add_argument("--frame-model", metavar="MODEL", help=f"a SigLIP (default: {FRAME_EMBEDDER})")
    group.add_argument("--text-model", metavar="MODEL", help=f"for the meaning of speech (default: {TEXT_EMBEDDER})")
    group.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    shared.add_flags(group, HubOptions, without=["revision"])


@contextmanager
def _progress(files: int, is_shown: bool) -> Iterator[OnProgress]:
    """A bar that counts files, with the place in the present one beside it. Warnings go above it."""
    with progress_bar(files, 0, is_shown, unit="file") as (bar, say), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        bar.miniters, bar.mininterval, bar.smoothing = 0, 0.2 if sys.stderr.isatty() else 10, 0

        def show(progress: Progress) -> None:
            stage = STAGES.get(progress.stage)
            bar.set_postfix_str(f"{stage} {clock(progress.done)}/{clock(progress.total)}" if stage else "", False)
            bar.update(0 if stage else progress.done - bar.n)

        yield show


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.videos or arguments.prune):
        raise OptionError("give the videos or folders to index, or --prune")
    speech, hub = shared.given(arguments, SpeechOptions), shared.given(arguments, HubOptions)
    videos = find_videos(arguments.videos, [arguments.out])
    if arguments.videos and not videos:
        raise OptionError(f"--out must be a folder of its own, and {arguments.out} has the videos in it")
    quiet_loading()
    from parallelvlm.console.processes import start_processes
    from parallelvlm.index.video_index import VideoIndex
    from parallelvlm.speech.written import checked_language

    checked_language(SpeechOptions(**speech))
    processes, device = start_processes(arguments.device)
    models = {"frame_model": arguments.frame_model, "text_model": arguments.text_model}
    index = VideoIndex(arguments.out, device=device, create=bool(videos), **models, **hub)
    with _progress(len(videos), processes.is_main_process and bool(videos)) as on_progress:
        added = index.add(videos, on_progress=on_progress, **speech)
    indexed = len(added.indexed)
    if processes.num_processes > 1:
        from accelerate.utils import gather_object

        indexed = len({*gather_object(added.indexed)} - added.failed.keys())
    if processes.is_main_process:
        parts = [f"{indexed:,} indexed", f"{len(added) - indexed - len(added.failed):,} unchanged"] * bool(videos)
        parts += [f"{len(index.prune()):,} forgotten"] if arguments.prune else []
        parts += [f"{len(added.failed):,} failed; the same command tries those again"] * bool(added.failed)
        note(f"{arguments.out}: {', '.join(parts)}")
    processes.end_training()
    return int(bool(added.failed) and processes.is_main_process)
