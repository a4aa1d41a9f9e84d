"""`parallelvlm batch`: its lines, its resuming, and its windows."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from parallelvlm import VideoSpecDecoder
from parallelvlm.batch.results import Results, lock
from parallelvlm.batch.timeline import clock
from parallelvlm.cli import main

from support import tiny
from support.devices import ON_CPU, TORCHRUN


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


@pytest.fixture
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clips/more").mkdir(parents=True)
    Path("clips/notes.txt").write_text("no video")
    Path("clips/aM01.XML").write_text("<NonRealTimeMeta/>")
    names = ["clips/a.mp4", "clips/b $é\x1b.mp4", "clips/more/a.mp4"]
    return [str(tiny.save_clip(Path(name), seed, count=6)) for seed, name in enumerate(names)]


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def flags(smol):
    return ["--out=out.jsonl", f"--model={smol}", "--device=cpu", "--num-frames=2", "--max-new-tokens=12"]


@pytest.fixture
def batch(flags, monkeypatch):
    """Runs the command, and gives the videos that it answered about."""

    def run(*given, status=0, question="Why?", videos=("clips",)):
        answered, add = [], Results.add
        with monkeypatch.context() as patch:
            patch.setattr(
                Results, "add", lambda self, job, line: answered.append(str(job.video)) or add(self, job, line)
            )
            assert main(["batch", *videos, question, *flags, *given]) == status
        return sorted(answered)

    return run


def test_a_line_for_each_video_with_the_librarys_text(batch, library, clips, capsys):
    Path("clips/broken.mp4").write_bytes(b"no video")
    batch("--batch-size=2", videos=["clips", "./clips/more/../a.mp4"], status=1)
    found = {line["video"]: line for line in lines()}
    assert len(lines()) == 4 and "is not a video" in found.pop("clips/broken.mp4")["error"]
    wanted = {clip: (0, 3, library.generate(clip, "Why?", num_frames=2, max_new_tokens=12).text) for clip in clips}
    assert {video: (line["start"], line["end"], line["text"]) for video, line in found.items()} == wanted
    assert "3 answered, 3 of them cut off by --max-new-tokens, 1 failed" in capsys.readouterr().err

    assert batch(status=1) == ["clips/broken.mp4"]
    shutil.copy(clips[0], "clips/broken.mp4")
    tiny.save_clip(Path(clips[2]), seed=9, count=4)
    assert batch() == ["clips/broken.mp4", clips[2]], "what failed, and what has changed"
    assert sorted(line["video"] for line in lines()) == sorted([*clips, "clips/broken.mp4"])
    assert batch() == []


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_torn_line_is_neither_lost_nor_doubled(batch, clips, kept):
    batch()
    whole, (*first, last) = lines(), Path("out.jsonl").read_text().splitlines(keepends=True)
    Path("out.jsonl").write_text("".join(first) + last[:kept])
    assert batch() == ([] if kept == -1 else [whole[-1]["video"]])
    assert lines() == whole


def test_it_goes_on_from_another_folder_and_keeps_the_lines_of_other_videos(batch, clips, tmp_path, monkeypatch):
    batch(videos=clips[:2])
    monkeypatch.chdir("clips")
    assert batch("--out=../out.jsonl", videos=["a.mp4", "more"]) == ["more/a.mp4"]
    monkeypatch.chdir(tmp_path)
    assert batch() == [] and len(lines()) == 3


KILLED = """
import os, signal, sys
from parallelvlm.batch.results import Results
from parallelvlm.cli import main
add = Results.add
Results.add = lambda *given: add(*given) or os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_after_a_kill_two_processes_share_what_is_left(batch, flags, clips):
    arguments = ["batch", "clips", "Why?", *flags, "--window=1"]
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments], capture_output=True).returncode == -9
    assert len(lines()) == 1
    subprocess.run([*TORCHRUN, "-m", "parallelvlm", *arguments], env=ON_CPU, check=True, timeout=300)
    batch("--window=1", "--out=alone.jsonl")
    assert sorted(map(str, lines())) == sorted(map(str, lines("alone.jsonl"))) and len(lines()) == 9


def test_windows_with_choices_tell_when(batch, library, clips, clip, capsys):
    batch("--window=5", "--start=1", "--choices=yes,no", "--plot=when.png", videos=[str(clip), clips[1]])
    found = sorted((line for line in lines() if line["video"] == str(clip)), key=lambda line: line["start"])
    assert [(line["start"], line["end"]) for line in found] == [(1, 6), (6, 11), (11, 12)]
    for line, (start, end) in zip(found, [(2.5, 4.5), (7.5, 9.5), (11, 12)], strict=True):
        wanted = library.generate(clip, "Why?", num_frames=2, start=start, end=end, choices=["yes", "no"])
        assert (line["text"], line["probabilities"]) == (wanted.text, pytest.approx(wanted.probabilities))
    best, out = max(found, key=lambda line: line["probabilities"]["yes"]), capsys.readouterr().out
    first = out.partition(f'{clip}: the stretches where "yes" is likeliest\n')[2].splitlines()[0]
    assert first.split() == [f"{best['probabilities']['yes']:.1%}", clock(best["start"]), "to", clock(best["end"])]
    assert "\x1b" not in out and Image.open("when.png").size[0] > 500


def test_a_video_that_ends_before_the_first_window_fails(batch, clips, clip):
    batch("--window=2", "--start=9", videos=[str(clip), clips[0]], status=1)
    assert [(line["video"], line["start"]) for line in lines() if "error" in line] == [(clips[0], None)]


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_the_windows_of_a_damaged_video_do_not_depend_on_the_batch(flags, clips, clip):
    data = bytearray(clip.read_bytes())
    data[len(data) * 3 // 10 : len(data) // 2] = bytes(len(data) // 2 - len(data) * 3 // 10)
    Path("damaged.mp4").write_bytes(data)
    for size in (1, 16):
        main(["batch", "damaged.mp4", "Why?", *flags, "--window=2", f"--batch-size={size}", f"--out={size}.jsonl"])
    assert sorted(map(str, lines("1.jsonl"))) == sorted(map(str, lines("16.jsonl")))
    assert any("text" in line for line in lines("1.jsonl"))


def test_a_run_with_no_answer_does_not_fix_the_settings(batch, clips):
    batch("--start=100", status=1)
    Path("out.jsonl").chmod(0o600)
    assert batch() == sorted(clips) and len(lines()) == 3
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600


def test_times_are_written_as_the_flags_take_them():
    assert list(map(clock, (0, 59.999, 61.5, 3725))) == ["0:00", "1:00", "1:01.50", "1:02:05"]


def test_a_schema_gives_parsed(batch, clips):
    batch('--json-schema={"type": "array", "items": {"type": "boolean"}, "maxItems": 1}', videos=clips[:1])
    [line] = lines()
    assert line["parsed"] == json.loads(line["text"])


def test_mistakes_lose_nothing(batch, clips, capsys):
    def refused(problem, *given, **more):
        before = Path("out.jsonl").read_bytes()
        assert batch(*given, status=2, **more) == []
        assert problem in capsys.readouterr().err and Path("out.jsonl").read_bytes() == before

    Path("out.jsonl").write_text("my notes\n")
    refused("out.jsonl exists")
    Path("out.jsonl").write_text("")
    refused("cannot be enforced", '--json-schema={"type": "strng"}')
    batch()
    refused("was begun with question=Why?, not How?", question="How?")
    refused("was begun with num_frames=2, not 3", "--num-frames=3")
    refused("the last argument is the question", question=clips[0])
    refused("there is no file or folder gone.mp4", videos=["gone.mp4"])
    refused("--plot needs", "--plot=when.png")
    refused("window must be a number above 0", "--window=0")
    refused("more than 100,000 windows", "--window=1e-320", "--out=other.jsonl")
    refused("--out must be a file", f"--out={os.devnull}")
    with lock(Path("out.jsonl")):
        refused("another run is writing")
    with Path("out.jsonl").open("a") as file:
        file.write("my notes\n")
    refused("delete its line 4")
