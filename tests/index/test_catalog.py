"""The catalog while another process holds its lock."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from parallelvlm import ParallelVLMError
from parallelvlm.answer import Cue
from parallelvlm.index.catalog import Catalog, Content

FILE = Path("a.mp4")
WRITES = {
    "create": lambda catalog: catalog.create(),
    "link": lambda catalog: catalog.link(Path("b.mp4"), Content("b", 1, "b")),
    "unlink": lambda catalog: catalog.unlink([FILE]),
    "retire_unlinked": lambda catalog: catalog.retire_unlinked(),
    "delete": lambda catalog: catalog.delete(1),
    "note_scanned": lambda catalog: catalog.note_scanned(1, 2, 2, is_done=True),
    "forget_speech": lambda catalog: catalog.forget_speech(1, 0, "{}"),
    "note_heard": lambda catalog: catalog.note_heard(1, [Cue(1, 2, "a blue boat")], 2, is_done=True),
}


@pytest.fixture
def catalog(tmp_path):
    catalog = Catalog(tmp_path / "catalog.sqlite")
    catalog.create()
    catalog.note_heard(catalog.link(FILE, Content("a", 1, "a")), [Cue(0, 1, "a red car")], 1, is_done=False)
    return catalog


@contextmanager
def another_writer(tmp_path):
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as other, other:
        other.execute("UPDATE videos SET duration = 7")
        yield


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_waits_for_another(catalog, tmp_path, write):
    with ThreadPoolExecutor() as pool:
        with another_writer(tmp_path):
            writing = pool.submit(write, catalog)
            has_waited = not wait([writing], timeout=0.2).done
        writing.result()
    assert has_waited


def test_a_search_does_not_wait_for_a_write(catalog, tmp_path, monkeypatch):
    monkeypatch.setattr("parallelvlm.index.catalog.BUSY_SECONDS", 0)
    with another_writer(tmp_path):
        assert catalog.search_words("car", 5, ()) == [(1, Cue(0, 1, "a red car"), 1)]
        assert catalog.files() == [FILE]


def test_a_lock_that_is_never_released_is_not_called_damage(catalog, tmp_path, monkeypatch):
    monkeypatch.setattr("parallelvlm.index.catalog.BUSY_SECONDS", 0)
    with another_writer(tmp_path), pytest.raises(ParallelVLMError, match="another program") as raised:
        catalog.unlink([FILE])
    assert "restore" not in str(raised.value)
