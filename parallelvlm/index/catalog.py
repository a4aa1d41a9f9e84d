"""The SQLite database that says which files hold which videos, how far each is indexed, and what is said in it.

A video is a content, known by its SHA-256. Copies of a file share one, and a file that moves keeps its own.
"""

import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from parallelvlm.answer import Cue
from parallelvlm.errors import ParallelVLMError, first_line
from parallelvlm.index import passages

BUSY_SECONDS = 600
SCHEMA = """
CREATE TABLE IF NOT EXISTS videos (
    id INTEGER PRIMARY KEY AUTOINCREMENT, sha256 TEXT UNIQUE, size INTEGER, opening_sha256 TEXT,
    duration REAL DEFAULT 0, scanned_until REAL DEFAULT 0, is_scanned INTEGER DEFAULT 0,
    speech TEXT DEFAULT '{}', heard_until REAL DEFAULT 0, is_heard INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, video INTEGER);
CREATE INDEX IF NOT EXISTS files_by_video ON files (video);
"""
CANNOT_WRITE = ("full", "disk I/O", "readonly", "unable to open")  # in SQLite's messages


class Content(NamedTuple):
    sha256: str
    size: int
    opening_sha256: str  # of the first 64 kB, by which a search tells that a file has only grown


class Entry(NamedTuple):
    """A row of `videos`."""

    id: int
    sha256: str
    size: int
    opening_sha256: str
    duration: float
    scanned_until: float  # where the scan goes on, after a stop or once the file has grown
    is_scanned: bool
    speech: str  # JSON: the subtitle files, language and speech model that the passages are from
    heard_until: float
    is_heard: bool


class Catalog:
    """Each method is one transaction on a connection of its own, so threads and processes can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _transaction(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """A writer takes its lock first: SQLite does not wait for it after a read, and FTS5 reads before it writes."""
        try:
            with closing(sqlite3.connect(self._path, BUSY_SECONDS)) as database, database:
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
        except sqlite3.DatabaseError as error:
            if "is locked" in str(error):
                remedy = "close it there, and run the same command again"
                raise ParallelVLMError(f"another program keeps {self._path} locked; {remedy}") from error
            if any(words in str(error) for words in CANNOT_WRITE):
                remedy = "free some space or make it writable, and run the same command again"
                raise ParallelVLMError(f"cannot write {self._path}: {first_line(error)}; {remedy}") from error
            remedy = "restore the index or make a new one"
            raise ParallelVLMError(f"cannot read {self._path}: {first_line(error)}; {remedy}") from error

    def create(self) -> None:
        with self._transaction() as database:
            database.executescript(f"BEGIN IMMEDIATE; {SCHEMA} {passages.SCHEMA} COMMIT;")

    def _entry(self, condition: str, *values: object) -> Entry | None:
        with self._transaction() as database:
            row = database.execute(f"SELECT * FROM videos WHERE {condition}", values).fetchone()
        return Entry(*row) if row else None

    def entry(self, video: int) -> Entry | None:
        return self._entry("id = ?", video)

    def entry_with(self, sha256: str) -> Entry | None:
        return self._entry("sha256 = ?", sha256)

    def entry_at(self, path: Path) -> Entry | None:
        return self._entry("id = (SELECT video FROM files WHERE path = ?)", os.fsencode(path))

    def has_frames(self) -> bool:
        return self._entry("is_scanned AND sha256 IS NOT NULL LIMIT 1") is not None

    def has_passages(self) -> bool:
        with self._transaction() as database:
            return database.execute("SELECT 1 FROM passages LIMIT 1").fetchone() is not None

    def files(self, video: int | None = None) -> list[Path]:
        """Those of one video, or of all."""
        condition, values = ("", ()) if video is None else ("WHERE video = ?", (video,))
        with self._transaction() as database:
            rows = database.execute(f"SELECT path FROM files {condition} ORDER BY path", values)
            return [Path(os.fsdecode(path)) for (path,) in rows]

    def link(self, path: Path, content: Content, grown_from: int | None = None) -> int:
        """Notes what a file holds, and returns the video's id. A video that has grown keeps its id and its rows."""
        with self._transaction(writes=True) as database:
            if grown_from is not None:
                changes = "sha256 = ?, size = ?, opening_sha256 = ?, is_scanned = 0, is_heard = 0"
                database.execute(f"UPDATE OR IGNORE videos SET {changes} WHERE id = ?", (*content, grown_from))
            database.execute("INSERT OR IGNORE INTO videos (sha256, size, opening_sha256) VALUES (?, ?, ?)", content)
            (video,) = database.execute("SELECT id FROM videos WHERE sha256 = ?", (content.sha256,)).fetchone()
            database.execute("INSERT OR REPLACE INTO files VALUES (?, ?)", (os.fsencode(path), video))
        return int(video)

    def unlink(self, paths: Iterable[Path]) -> None:
        with self._transaction(writes=True) as database:
            database.executemany("DELETE FROM files WHERE path = ?", ((os.fsencode(path),) for path in paths))

    def retire_unlinked(self) -> list[int]:
        """The videos that no file holds. They lose their hashes, so that none is taken up again half deleted."""
        unlinked = "id NOT IN (SELECT video FROM files)"
        with self._transaction(writes=True) as database:
            database.execute(f"UPDATE videos SET sha256 = NULL WHERE {unlinked}")
            return [video for (video,) in database.execute(f"SELECT id FROM videos WHERE {unlinked}")]

    def delete(self, video: int) -> None:
        with self._transaction(writes=True) as database:
            database.execute("DELETE FROM passages WHERE video = ?", (video,))
            database.execute("DELETE FROM videos WHERE id = ?", (video,))

    def note_scanned(self, video: int, until: float, duration: float, is_done: bool) -> None:
        with self._transaction(writes=True) as database:
            statement = "UPDATE videos SET scanned_until = ?, duration = ?, is_scanned = ? WHERE id = ?"
            database.execute(statement, (until, duration, is_done, video))

    def forget_speech(self, video: int, since: float, speech: str) -> None:
        with self._transaction(writes=True) as database:
            database.execute("DELETE FROM passages WHERE video = ? AND start_time >= ?", (video, since))
            statement = "UPDATE videos SET speech = ?, heard_until = ?, is_heard = 0 WHERE id = ?"
            database.execute(statement, (speech, since, video))

    def note_heard(self, video: int, said: Iterable[Cue], until: float, is_done: bool) -> None:
        with self._transaction(writes=True) as database:
            passages.add_passages(database, video, said)
            database.execute("UPDATE videos SET heard_until = ?, is_heard = ? WHERE id = ?", (until, is_done, video))

    def texts(self, places: Iterable[tuple[int, float]]) -> list[str | None]:
        """The text of each passage with that video and start, or None where there is none."""
        statement = "SELECT (SELECT text FROM passages WHERE video = ? AND start_time = ?)"
        with self._transaction() as database:
            return [database.execute(statement, place).fetchone()[0] for place in places]

    def search_words(self, query: str, limit: int, without: Collection[int]) -> list[tuple[int, Cue, float]]:
        with self._transaction() as database:
            return list(passages.search_words(database, query, limit, without))
