"""`reader="decord"`, and its child process."""

import io
import sys

import numpy as np
import pytest

from parallelvlm import ParallelVLMError, VideoError, load_video
from parallelvlm.video import with_decord

from support.clips import numbers, write

pytestmark = pytest.mark.skipif(not with_decord.find_spec("decord"), reason="decord has no wheel for this machine")


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return write(tmp_path_factory.mktemp("counted") / "12:30 %d.mp4")


def test_it_takes_frames_by_number_as_the_benchmarks_do(counted):
    video = load_video(counted, 8, reader="decord")
    assert numbers(video) == np.linspace(0, 59, 8, dtype=int).tolist() != numbers(load_video(counted, 8))
    assert [*video.timestamps[:2], video.duration] == pytest.approx([0, 0.8, 6])
    video = load_video(io.BytesIO(counted.read_bytes()), fps=1, start="0:02", max_pixels=768, reader="decord")
    assert (numbers(video), video.size) == ([20, 30, 40, 50], (24, 32))
    assert "decord" not in sys.modules


@pytest.mark.parametrize(
    ("child", "problem"),
    [
        ("import time; time.sleep(600)", "did not read .* in 1 s"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
        ("raise RuntimeError('no stream')", "decord cannot read .*no stream"),
    ],
)
def test_a_hang_or_a_crash_stays_in_the_child(counted, monkeypatch, child, problem):
    monkeypatch.setattr(with_decord, "CHILD", child)
    monkeypatch.setattr(with_decord, "START_SECONDS", 1 if "sleep" in child else 60)
    with pytest.raises(VideoError, match=problem):
        load_video(counted, reader="decord")


def test_a_playlist_never_reaches_it_and_its_absence_is_named(counted, monkeypatch):
    with pytest.raises(VideoError, match="playlist"):
        load_video(io.BytesIO(f"ffconcat version 1.0\nfile '{counted}'\n".encode()), reader="decord")
    monkeypatch.setattr(with_decord, "find_spec", lambda _: None)
    with pytest.raises(ParallelVLMError, match="extra `decord`"):
        load_video(counted, reader="decord")
