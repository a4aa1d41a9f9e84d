"""Work that needs neither PyTorch nor transformers, done on other cores during the seconds that they take to import."""

import argparse
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from huggingface_hub import try_to_load_from_cache

from parallelvlm.options import FrameOptions
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.early_scan import scanning_early

CHUNK_BYTES = 1 << 23
LONG_SECONDS = 65  # a shorter video is seldom scanned, and then quickly


@contextmanager
def head_start(arguments: argparse.Namespace, video: Video | VideoFile, frames: FrameOptions) -> Iterator[None]:
    """Reads the weights into the page cache, and scans a long video. What is unfinished at the end is dropped."""
    stop = threading.Event()
    with ThreadPoolExecutor(1, "parallelvlm-head-start") as thread, ExitStack() as work:
        work.callback(stop.set)
        thread.submit(_read, _weight_files(arguments), stop)
        if (
            isinstance(video, VideoFile)
            and isinstance(path := video.source.place, Path)
            and _may_be_scanned(video, frames)
        ):
            work.enter_context(scanning_early(video, path, frames))
        yield


def _weight_files(arguments: argparse.Namespace) -> list[Path]:
    """Those that are on this machine, if they leave room for the model that is made of them."""
    with suppress(OSError, ValueError):  # loading the model will say what is wrong
        folder = Path(os.path.expanduser(arguments.model))  # noqa: PTH111 - Path's raises on "~name"
        if not folder.is_dir():
            config = try_to_load_from_cache(arguments.model, "config.json", arguments.cache_dir, arguments.revision)
            if not isinstance(config, str):
                return []
            folder = Path(config).parent
        files = sorted(folder.glob("model*.safetensors"))
        if 2 * sum(file.stat().st_size for file in files) < psutil.virtual_memory().available:
            return files
    return []


def _read(files: list[Path], stop: threading.Event) -> None:
    chunk = bytearray(CHUNK_BYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while not stop.is_set() and file.readinto(chunk):
                pass


def _may_be_scanned(video: VideoFile, frames: FrameOptions) -> bool:
    """Only the model can settle that."""
    start, end = frames.time_range
    is_left_open = not (frames.select or frames.sets_count or frames.reader == "decord")
    return (is_left_open or frames.select == "changes") and min(end, video.duration) - start > LONG_SECONDS
