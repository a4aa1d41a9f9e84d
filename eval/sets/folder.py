"""A standard set's files, from the hub or a local folder. Its videos may still be in their archives."""

import hashlib
import io
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.eval.sets.rows import read_rows

TABLE_KINDS = (".parquet", ".json", ".jsonl")


class _Joined(io.RawIOBase):
    """The parts of a split archive, end to end."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self._parts, self._at = list(parts), 0

    def readinto(self, buffer: Any) -> int:
        while self._parts:
            with self._parts[0].open("rb") as file:
                file.seek(self._at)
                if count := file.readinto(buffer):
                    self._at += count
                    return count
            self._parts, self._at = self._parts[1:], 0
        return 0


def download(hub_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, repo_type="dataset", revision=revision))
    except Exception as error:  # those of the hub, of its HTTP library and of the disk share no class
        raise ParallelVLMError(
            f"cannot download {hub_id} ({first_line(error)}); give a local copy as --data"
        ) from error


class SetFolder:
    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        if not root.is_dir():
            raise OptionError(f"{root} is not a folder")
        self.root, self._say = root, say
        self._tables = sorted(path for kind in TABLE_KINDS for path in root.rglob(f"*{kind}"))

    def rows(self, patterns: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Of the tables that the first pattern to match any names, without their extension."""
        for pattern in (pattern + kind for pattern in patterns for kind in TABLE_KINDS):
            if tables := [path for path in self._tables if path.match(pattern)]:
                return [row.cells for table in tables for row in read_rows(table, columns)]
        return []

    def video(self, *names: str) -> tuple[str, Path]:
        """The first name, and the file of whichever is there. A missing video fails when it is asked about."""
        found = next((self.root / name for name in names if (self.root / name).exists()), None)
        found = found or next(
            (root / name for root in self._unpacked for name in names if (root / name).exists()), None
        )
        return names[0], found or self.root / names[0]

    @cached_property
    def _unpacked(self) -> list[Path]:
        """Each archive is unpacked once, into the hub's cache: the set's own folder may be read-only."""
        from huggingface_hub import cached_assets_path

        archives = sorted([*self.root.glob("*.zip"), *self.root.glob("*.tar"), *self.root.glob("*.tar.part*")])
        folders = []
        for name, group in groupby(archives, lambda path: path.name.partition(".part")[0]):
            parts = list(group)
            identity = repr([(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts])
            folder = cached_assets_path("parallelvlm", "sets", hashlib.sha256(identity.encode()).hexdigest()[:16])
            if not (folder / ".unpacked").exists():
                self._say(f"unpacking {name} into {folder}")
                _unpack(parts, folder)
                (folder / ".unpacked").touch()
            folders.append(folder)
        return folders


def _unpack(parts: list[Path], folder: Path) -> None:
    try:
        if parts[0].suffix == ".zip":
            with zipfile.ZipFile(parts[0]) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(fileobj=_Joined(parts), mode="r|*", bufsize=1 << 20) as tarred:
                tarred.extractall(folder, filter="data")
    except (OSError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise ParallelVLMError(f"cannot unpack {parts[0]}: {first_line(error)}") from error
