"""An evaluation's folder: its settings, and each result as soon as it is known."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from parallelvlm.errors import OptionError
from parallelvlm.storage import check_record, write_json

FORMAT_VERSION = 1
OUTPUTS = ("summary.json", "samples.jsonl", "table.md", "plots.png", "captions.jsonl")
Record = dict[str, Any]


def video_digest(path: Path) -> str | None:
    """Of its size and its first bytes. None if it cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return f"{path.stat().st_size}-{hashlib.sha256(file.read(1 << 16)).hexdigest()[:16]}"
    return None


class Ledger:
    """Each process appends to a file of its own, and every process reads them all."""

    def __init__(self, out: Path, settings: Record, videos: Sequence[Path]) -> None:
        """`videos` has each sample's."""
        self._digests = list(map(cache(video_digest), videos))
        self._folder, self._settings = out / "ledger", settings
        remedy = "give the same options, or another --out"
        self._begun = check_record(self._folder / "settings.json", FORMAT_VERSION, settings, remedy)
        if not self._begun and (taken := [name for name in OUTPUTS if (out / name).exists()]):
            raise OptionError(f"{out} has a {taken[0]} that would be overwritten; give another --out")

    def read(self) -> dict[tuple[int, str], Record]:
        """By sample and method. An answer replaces a failure.

        A line that a kill tore is no result, and neither is an answer about a video that has been replaced.
        """
        results: dict[tuple[int, str], Record] = {}
        for path in sorted(self._folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                try:
                    result = json.loads(line)
                except ValueError:
                    continue
                key = (result.pop("sample"), result.pop("method"))
                current = key[0] < len(self._digests) and self._digests[key[0]] in (None, result.pop("video_digest"))
                if current and (key not in results or results[key]["error"]):
                    results[key] = result
        return results

    def add(self, process: int, sample: int, method: str, result: Record) -> None:
        if not self._begun:  # not before, so that a run which never started leaves no settings to match
            self._folder.mkdir(parents=True, exist_ok=True)
            self._begun = {"format_version": FORMAT_VERSION} | self._settings
            write_json(self._folder / "settings.json", self._begun)
        with (self._folder / f"{process}.jsonl").open("a") as file:
            file.write(
                "\n" + json.dumps({"sample": sample, "method": method, "video_digest": self._digests[sample]} | result)
            )  # clear of any torn line
            file.flush()
            os.fsync(file.fileno())
