"""Adding and searching, as files come, move, grow and go."""

import json
import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from parallelvlm import Cancelled, ParallelVLMError, VideoIndex
from parallelvlm.answer import Cue
from parallelvlm.index import adding, searching, vectors
from parallelvlm.index.catalog import Catalog
from parallelvlm.index.store import RECORD
from parallelvlm.speech import Transcript
from parallelvlm.speech.transcriber import Transcriber

from support import clips, tiny
from support.embedders import save_scenes, save_siglip, save_subtitles


def best(index, query):
    hit = index.search(query)[0]
    return Path(hit.video).name, hit.start, hit.end


def stored(index, video):
    """Each row's time. A second row for a frame would show here."""
    return index.frame_scores(video, "red").times.tolist()


def test_it_finds_a_scene_and_reads_nothing_twice(index, videos, embedded, tmp_path):
    assert index.search("green") == []
    assert len(index.add(videos).indexed) == 2
    assert best(index, "green") == ("a.mp4", 5, 8)
    assert len(embedded) == 5

    again = VideoIndex(index.folder)  # it knows its models
    assert len(again.add([videos / "a.mp4"], str(videos)).unchanged) == 2
    assert best(again, "blue") == ("b.mp4", 4, 8)
    assert len(again.search("red", top=2)) == 2
    assert len(embedded) == 5


def test_files_that_move_or_swap_names_keep_their_rows(index, videos, embedded):
    index.add(videos)
    embedded.clear()
    (videos / "a.mp4").rename(videos / "c.mp4")
    (videos / "more/b.mp4").rename(videos / "a.mp4")
    index.add(videos)
    assert (best(index, "green"), best(index, "blue")) == (("c.mp4", 5, 8), ("a.mp4", 4, 8))
    assert not embedded


def test_a_changed_file_gives_no_stale_hit_and_is_indexed_anew(index, videos):
    index.add(videos)
    save_scenes(videos / "a.mp4", white=2, green=2)
    with pytest.warns(UserWarning, match=r"missing or have changed: .*a\.mp4"):
        assert {Path(hit.video).name for hit in index.search("green")} == {"b.mp4"}
    with pytest.warns(UserWarning, match="scanned now"):
        assert stored(index, videos / "a.mp4") == [0, 2]
    assert index.add(videos).indexed == [videos / "a.mp4"]
    assert best(index, "green") == ("a.mp4", 2, 4)
    assert len(index._store.frames) == 4


def test_an_unplugged_drive_loses_nothing_until_it_is_pruned(index, videos, embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "FRAMES", 1)  # the missing file takes every candidate
    index.add(videos)
    (videos / "more").rename(tmp_path / "away")
    index.add(videos)
    with pytest.warns(UserWarning, match=r"b\.mp4"):
        assert best(index, "blue")[0] == "a.mp4"
    (tmp_path / "away").rename(videos / "more")
    assert best(index, "blue") == ("b.mp4", 4, 8)
    assert len(embedded) == 5

    shutil.rmtree(videos / "more")
    assert index.prune() == [videos / "more/b.mp4"]
    assert (index.videos, len(index._store.frames)) == ([videos / "a.mp4"], 3)


@pytest.mark.filterwarnings("ignore:.*(break in its data|damaged|cut)")
def test_a_recording_that_grows_is_read_from_where_it_ended(index, open_index, tmp_path, embedded):
    whole = clips.write(tmp_path / "whole.ts", range(200)).read_bytes()
    (path := tmp_path / "camera.ts").write_bytes(whole[: len(whole) // 188 * 3 // 4 * 188])
    index.add(path)
    path.write_bytes(whole)
    assert index.search("red")  # what is indexed is still true
    embedded.clear()
    assert index.add(path).indexed == [path]
    assert len(embedded) <= 7
    (fresh := open_index("fresh")).add(path)
    assert stored(index, path) == stored(fresh, path)


def test_a_damaged_file_does_not_end_the_run(index, videos):
    (videos / "0.mp4").write_bytes((videos / "a.mp4").read_bytes()[:300])
    (videos / "1.mp4").touch()
    with pytest.warns(UserWarning, match=r"[01]\.mp4"):
        added = index.add(videos)
    assert (len(added.indexed), list(added.failed)) == (2, [videos / "0.mp4", videos / "1.mp4"])


@pytest.mark.parametrize("writes", [0, 2])
def test_a_stop_between_the_vectors_and_the_catalog_leaves_no_second_row(
    index, tmp_path, monkeypatch, embedded, writes
):
    path = tiny.save_clip(tmp_path / "a.mp4", seed=1, count=12, rate=1)
    monkeypatch.setattr(adding, "FRAMES_PER_WRITE", 4)
    note, allowed = Catalog.note_scanned, iter(range(writes))

    def stop(*arguments, **options):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        note(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Catalog, "note_scanned", stop)
        index.add(path)
    embedded.clear()
    index.add(path)
    assert stored(index, path) == list(range(12))
    assert len(embedded) == (5 if writes else 12)


def test_progress_is_reported_and_can_cancel(index, videos):
    with pytest.raises(Cancelled):
        index.add(videos, on_progress=lambda progress: progress != ("files", 1, 2))
    reports = []
    assert len(index.add(videos, on_progress=reports.append).indexed) == 1
    assert reports[-2:] == [("scan", 8, 8), ("files", 2, 2)]


def test_writers_share_the_files(open_index, tmp_path, embedded):
    paths = [tiny.save_clip(tmp_path / f"{seed}.mp4", seed, count=3, rate=1) for seed in range(6)]
    indexes = [open_index(), open_index()]
    with ThreadPoolExecutor(2) as pool:
        added = list(pool.map(lambda index: index.add(paths), indexes))
    assert sorted(added[0].indexed + added[1].indexed) == paths
    assert len(embedded) == len(indexes[0]._store.frames) == 18


def test_speech_is_found_by_words_and_by_meaning_and_follows_its_subtitles(index, videos, embedded):
    save_subtitles(videos / "a.srt", (1, 3, "The budget is approved"), (9, 11, "Zoë was whispering"))
    index.add(videos)
    assert best(index, "zoe whispers") == ("a.mp4", 9, 11)  # the tiny text model knows neither word
    assert best(index, "green") == ("a.mp4", 5, 8)
    assert index.search("budget")[0].text == "The budget is approved"

    save_subtitles(videos / "a.srt", (2, 4, "Lunch at noon"))
    assert index.add(videos).indexed == [videos / "a.mp4"]
    assert best(index, "lunch") == ("a.mp4", 2, 4)
    assert not any("budget" in hit.text for hit in index.search("budget"))
    assert (len(index._store.speech), len(embedded)) == (1, 5)

    shutil.copy(videos / "a.mp4", videos / "copy.mp4")  # it has no subtitles beside it
    assert not index.add(videos).indexed
    assert index.search("lunch")[0].text == "Lunch at noon"


def test_meaning_alone_finds_a_passage(index, videos, monkeypatch):
    save_subtitles(videos / "a.srt", (1, 3, "The budget is approved"), (9, 11, "Lunch at noon"))
    index.add(videos)
    monkeypatch.setattr(Catalog, "search_words", lambda *_: [])
    assert index.search("lunch at noon")[0].text == "Lunch at noon"


@pytest.mark.parametrize("query", ['"lunch', "lunch*", "NEAR(lunch)", "-lunch", "lunch'; --", "lunch\0", "^lunch:"])
def test_a_query_is_never_syntax(index, videos, query):
    save_subtitles(videos / "a.srt", (1, 3, "near lunch"), (9, 11, "noon"))
    index.add(videos / "a.mp4")
    assert [cue.text for _, cue, _ in index._store.catalog.search_words(query, 5, ())] == ["near lunch"]


def test_transcription_goes_on_where_it_failed(index, videos, monkeypatch):
    asked, is_offline = [], True

    def transcript(_self, _video, options, stretch=None, _on_progress=None):
        if options.transcript == "subtitles" or (is_offline and stretch[0]):
            return Transcript(problem="no model")
        asked.append(stretch)
        return Transcript([Cue(stretch[0] + 1, stretch[0] + 2, "noon" if stretch[0] else "lunch")])

    monkeypatch.setattr(Transcriber, "transcript", transcript)
    monkeypatch.setattr(adding, "SPEECH_SECONDS_PER_WRITE", 8)
    with pytest.warns(UserWarning, match="but not its speech: no model"):
        assert index.add(videos / "a.mp4").failed
    assert best(index, "green") == ("a.mp4", 5, 8)
    is_offline = False
    index.add(videos / "a.mp4")
    assert asked == [(0, 8), (8, math.inf)]
    assert (best(index, "lunch"), best(index, "noon")) == (("a.mp4", 1, 2), ("a.mp4", 9, 10))


def test_the_scores_of_one_video_are_read_from_the_index(index, videos, embedded):
    index.add(videos)
    found = index.frame_scores(videos / "a.mp4", "green", start=2, end=7)
    assert (found.times.tolist(), found.ends.tolist(), found.scores.argmax()) == ([2, 5], [5, 7], 1)
    assert len(embedded) == 5


def test_a_folder_that_is_no_index_is_left_alone(open_index, videos, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    for name in ("videos", "videos/a.mp4"):
        with pytest.raises(ParallelVLMError, match="exists and is not an index"):
            open_index(name)
    with pytest.raises(ParallelVLMError, match="is not an index"):
        VideoIndex(tmp_path / "missing", create=False)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_index_may_have_any_name_and_lie_among_its_videos(open_index, videos):
    index = open_index("videos/my #1 100%25 é?.index")
    index.add(videos)
    assert len(index.add(videos)) == 2
    assert best(index, "green") == ("a.mp4", 5, 8)
    assert sorted(path.name for path in videos.iterdir()) == ["a.mp4", "more", index.folder.name]


def test_another_model_is_refused_and_a_moved_one_is_not(index, videos, siglip, tmp_path):
    index.add(videos)
    moved = shutil.copytree(siglip, tmp_path / "moved")
    assert best(VideoIndex(index.folder, frame_model=moved), "green") == ("a.mp4", 5, 8)
    with pytest.raises(ParallelVLMError, match=r"differs from that in model\.safetensors"):
        VideoIndex(index.folder, frame_model=save_siglip(tmp_path / "other", seed=1)).add(videos)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / RECORD).write_text(json.dumps({"format_version": 2})), "has format 2.*upgrade"),
        (lambda folder: (folder / RECORD).write_text("{"), "is damaged"),
        (lambda folder: (folder / "catalog.sqlite").write_text("?" * 999), "cannot read .*catalog"),
        (lambda folder: shutil.rmtree(folder / "vectors"), "lost its vectors"),
        (lambda folder: [path.write_text("?") for path in folder.glob("vectors/*/data/*")], "cannot read .*vectors"),
    ],
)
def test_a_newer_or_damaged_index_is_refused(index, videos, damage, message):
    index.add(videos)
    damage(index.folder)
    with pytest.raises(ParallelVLMError, match=message):
        VideoIndex(index.folder).search("green")


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lancedb", None)
    with pytest.raises(ParallelVLMError, match=r"parallelvlm\[index\]"):
        VideoIndex(tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_large_table_is_clustered_and_still_finds_old_and_new_rows(index, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_ROWS", 1000)
    monkeypatch.setattr(vectors, "WRITES_BETWEEN_COMPACTIONS", 2)
    rows = np.random.default_rng(0).standard_normal((9, 500, 32), np.float32)
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
    table, times = index._store.frames, np.arange(500.0)
    for video, own in enumerate(rows):
        table.append(video, times, times + 1, own)
        table.compact_if_due()
    (clusters,) = table._table.list_indices()
    assert int(clusters.name.removeprefix("ivf_")) >= 4000
    for video in (0, 8):
        found = table.nearest(rows[video, 7], 3)
        assert (found.videos[0], found.starts[0], found.cosines[0]) == (video, 7, pytest.approx(1, abs=1e-3))
        assert video not in table.nearest(rows[video, 7], 50, without={video}).videos
