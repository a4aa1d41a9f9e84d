"""A standard set's files, from the hub or a local folder. Its videos may still be in their archives."""

import hashlib
import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.eval.sets.tar import unpack
from parallelvlm.system.tables import read_rows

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


class _Archive:
    """A zip file, or a tar file that may be in parts."""

    def __init__(self, parts: list[Path], say: Callable[[str], None]) -> None:
        self._parts, self._say, self._is_zip = parts, say, parts[0].suffix == ".zip"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
            remedy = "free some space in the hub's cache, or download it again if it is damaged"
            raise ParallelVLMError(f"cannot unpack {self._parts[0]}: {first_line(error)}; {remedy}") from error

    @cached_property
    def _names(self) -> set[str]:
        with self._reading(), zipfile.ZipFile(self._parts[0]) as zipped:
            return set(zipped.namelist())

    def may_hold(self, names: Sequence[str]) -> bool:
        return not (self._is_zip and self._names.isdisjoint(names))  # a tar file has no list

    @cached_property
    def unpacked(self) -> Path:
        """Once, into the hub's cache: the set's own folder may be read-only."""
        from huggingface_hub import cached_assets_path

        identity = repr([(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in self._parts])
        with self._reading():
            folder = cached_assets_path("parallelvlm", "sets", hashlib.sha256(identity.encode()).hexdigest()[:16])
        if not (folder / ".unpacked").exists():
            self._say(f"unpacking {self._parts[0].name} into {folder}")
            with self._reading():
                if self._is_zip:
                    with zipfile.ZipFile(self._parts[0]) as zipped:
                        zipped.extractall(folder)
                else:
                    with tarfile.open(fileobj=_Joined(self._parts), mode="r|*", bufsize=1 << 20) as tarred:
                        unpack(tarred, folder)
                (folder / ".unpacked").touch()
        return folder


class SetFolder:
    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        if not root.is_dir():
            raise OptionError(f"{root} is not a folder")
        self.root, self._say = root, say
        self._tables = sorted(path for kind in TABLE_KINDS for path in root.rglob(f"*{kind}"))

    def rows(self, patterns: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """The rows of the tables that the first matching pattern names. A pattern has no extension."""
        for pattern in (pattern + kind for pattern in patterns for kind in TABLE_KINDS):
            if tables := [path for path in self._tables if path.match(pattern)]:
                if tables[0].parent != tables[-1].parent:
                    raise OptionError(f"both {tables[0]} and {tables[-1]} could be the set's table; remove one")
                return [row.cells for table in tables for row in read_rows(table, columns)]
        return []

    def video(self, *names: str) -> tuple[str, Path]:
        """The first name, and the file of whichever is there. A missing video fails when it is asked about."""
        if found := next((self.root / name for name in names if (self.root / name).exists()), None):
            return names[0], found
        for archive in self._archives:
            if archive.may_hold(names):
                for path in (archive.unpacked / name for name in names):
                    if path.exists():
                        return names[0], path
        return names[0], self.root / names[0]

    @cached_property
    def _archives(self) -> list[_Archive]:
        tars = sorted([*self.root.glob("*.tar"), *self.root.glob("*.tar.part*")])
        groups = [list(parts) for _, parts in groupby(tars, lambda path: path.name.partition(".tar")[0])]
        return [
            _Archive(parts, self._say) for parts in (*([path] for path in sorted(self.root.glob("*.zip"))), *groups)
        ]
