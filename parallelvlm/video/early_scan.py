"""`find_stretches` in a process of its own. On a thread it would wait for Python's lock, which importing holds."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from parallelvlm.options import FrameOptions
from parallelvlm.video.changes import Stretch, early_scan_key, find_stretches
from parallelvlm.video.file import VideoFile
from parallelvlm.video.source import Source

IMPORT_ROOT = Path(__file__).parents[2]  # `python -m` imports from the folder that it runs in, so it must be ours


@contextmanager
def scanning_early(video: VideoFile, path: Path, options: FrameOptions) -> Iterator[None]:
    """Meanwhile a scan of this stretch of the file waits for that process. If that fails, it scans for itself."""
    command = [sys.executable, "-m", __name__, str(path.absolute()), json.dumps([options.start, options.end])]
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=IMPORT_ROOT, stdout=subprocess.PIPE, **quiet) as process:  # type: ignore[call-overload]

        @cache
        def result() -> list[Stretch] | None:
            output = process.communicate()[0]
            identity, stretches = (None, []) if process.returncode else json.loads(output)
            is_same_file = identity == repr(video.source.identity)
            return [Stretch(*each) for each in stretches] if is_same_file else None

        video.findings[early_scan_key(options)] = result
        try:
            yield
        finally:
            del video.findings[early_scan_key(options)]
            process.kill()


def _main(path: str, stretch: str) -> None:
    start, end = json.loads(stretch)
    source, options = Source(path), FrameOptions(start=start, end=end)
    print(json.dumps([repr(source.identity), find_stretches(VideoFile(source, options), options)]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
