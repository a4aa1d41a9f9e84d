"""The output file, which is also the record of what is done. A folder beside it has the settings and the locks."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from parallelvlm.batch.jobs import Job
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.storage import (
    append_json,
    check_settings,
    quick_digest,
    read_json_lines,
    read_record,
    write_json,
    write_text,
    writing,
)

FORMAT_VERSION = 1
FIELDS: dict[str, Any] = {"video": str, "start": int | float | None, "end": int | float | None}
Line = dict[str, Any]


def state_folder(out: Path) -> Path:
    return out.with_name(f".{out.name}.state")


class Results:
    """Every process appends to the one file, under a lock."""

    def __init__(self, out: Path, is_windowed: bool) -> None:
        self._out, self._state, self._is_windowed = out, state_folder(out), is_windowed
        self._record, self._appending = self._state / "settings.json", FileLock(self._state / "append.lock")
        self._repair = f"delete {out} to start again, or give another --out"
        self._real = cache(os.path.realpath)
        self._origin = Path.cwd()  # where the file's relative paths start

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A second run at the same time would answer everything twice."""
        with writing(self._state):
            lock = FileLock(self._state / "run.lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise ParallelVLMError(f"another run is writing to {self._out}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Refuses to mix answers of other settings. With no answer yet, there is nothing to mix with."""
        here, settings = self._out.resolve().parent, json.loads(json.dumps(settings))
        has_lines = self._out.exists() and self._out.stat().st_size
        if has_lines and not self._record.exists():
            raise OptionError(f"{self._out} exists, and {self._record} does not say what it has; give another --out")
        if all("error" in line for line in self._lines()):
            self._keep([])
            origin = os.path.relpath(self._origin, here)
            write_json(self._record, {"format_version": FORMAT_VERSION, "origin": origin, **settings})
        recorded = read_record(self._record, FORMAT_VERSION, self._repair)
        check_settings(self._out, recorded, settings, "give the same options, or another --out")
        self._origin = (here / recorded.get("origin", ".")).resolve()

    def _lines(self) -> Iterator[Line]:
        if self._out.exists():
            yield from read_json_lines(self._out, FIELDS, "have its video answered again")

    def _job_of(self, line: Line) -> Job:
        window = (line["start"], line["end"]) if self._is_windowed and line["start"] is not None else None
        return Job(Path(self._real(self._origin / line["video"])), window)

    def _key(self, job: Job) -> Job:
        return job._replace(video=Path(self._real(job.video)))

    def tidy(self, jobs: Collection[Job]) -> None:
        """Drops what a kill tore, and the lines of `jobs` that failed or whose video has changed."""
        digests = {video: quick_digest(video) for video in {self._key(job).video for job in jobs}}

        def stands(line: Line) -> bool:
            if (video := self._job_of(line).video) not in digests:
                return True
            return "error" not in line and digests[video] in (None, line.get("video_digest"))

        self._keep(filter(stands, self._lines()))

    def _keep(self, lines: Iterable[Line]) -> None:
        if self._out.exists():
            mode = self._out.stat().st_mode
            write_text(self._out.resolve(), "".join(json.dumps(line) + "\n" for line in lines))
            self._out.chmod(mode)

    def of(self, jobs: Collection[Job]) -> dict[Job, Line]:
        """The lines of those `jobs` that have one."""
        lines = {self._job_of(line): line for line in self._lines()}
        return {job: lines[key] for job in jobs if (key := self._key(job)) in lines}

    def add(self, job: Job, result: Line) -> None:
        video = job.video if Path.cwd() == self._origin else job.video.absolute()
        with writing(self._out), self._appending:
            append_json(self._out, {"video": str(video), **result})
