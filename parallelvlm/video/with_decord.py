"""The frames that published benchmarks used: decord's, evenly spaced by number.

decord can hang, and can crash beside CUDA, so it gets a child process with one thread and a time limit.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from parallelvlm.errors import OptionError, VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.file import VideoFile
from parallelvlm.video.frames import DEFAULT_FRAMES, Rule, Video, scaled, within
from parallelvlm.video.limits import check_kept, fitted
from parallelvlm.video.source import Source

START_SECONDS = 20
# The time limit allows for decoding this many frames to reach each one that is kept, on a very slow core.
FRAMES_TO_EACH, PIXELS_A_SECOND = 300, 5e7
CHILD = "import sys; from parallelvlm.video.with_decord import child; child(*sys.argv[1:])"


def read_with_decord(source: Source, options: FrameOptions, rule: Rule | None) -> Video:
    if not find_spec("decord"):
        raise OptionError('reader="decord" needs the package decord, which the extra `decord` installs')
    # Our own look comes first: it refuses playlists, which decord would follow, and whatever is past a limit.
    file = VideoFile(source, options, rule)
    check_kept(len(file.numbers), file.size)
    by_rule = file.numbers if rule and not options.sets_count else None
    decoded = min(file.frame_count, FRAMES_TO_EACH * len(file.timestamps))
    seconds = START_SECONDS + decoded * file.stored_pixels / PIXELS_A_SECOND
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _place(source, folder / "video")  # under a name in which FFmpeg can find no address or pattern
        command = [sys.executable, "-c", CHILD, name, json.dumps(asdict(options), default=float), json.dumps(by_rule)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            done = subprocess.run(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise VideoError(f"decord did not read {source.name} in {seconds:.0f} s; try the default reader") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            cause = said if done.returncode > 0 else f"it crashed with signal {-done.returncode}"
            raise VideoError(f"decord cannot read {source.name}: {cause}")
        with np.load(folder / "frames.npz") as saved:
            return Video(saved["frames"], saved["timestamps"], saved["duration"])


def _place(source: Source, path: Path) -> None:
    if isinstance(source.place, Path) and os.name == "posix":
        path.symlink_to(source.place.absolute())
    else:
        with source.open() as file, path.open("wb") as copy:
            shutil.copyfileobj(file, copy)


def child(folder: str, settings: str, by_rule: str) -> None:
    import decord

    options = FrameOptions(**json.loads(settings))
    reader = decord.VideoReader(str(Path(folder, "video")), num_threads=1)
    rate = reader.get_avg_fps()
    times = np.arange(len(reader)) / rate
    inside = within(times, options, len(reader) / rate)
    if chosen := json.loads(by_rule):
        numbers = np.unique(np.minimum(chosen, len(reader) - 1))
    elif options.fps:
        numbers = inside[:: max(1, round(rate / options.fps))]
    else:
        numbers = inside[
            np.linspace(0, len(inside) - 1, min(len(inside), options.num_frames or DEFAULT_FRAMES), dtype=int)
        ]
    frames = []
    for number in numbers.tolist():
        picture = reader[number].asnumpy()
        size = fitted(picture.shape[:2], options.max_pixels)
        check_kept(len(numbers), size)
        frames.append(scaled(picture, size))
    np.savez(Path(folder, "frames.npz"), frames=frames, timestamps=times[numbers], duration=len(reader) / rate)
