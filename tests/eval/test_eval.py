"""`parallelvlm eval`, from the command to its files."""

import json
import shutil
import subprocess
import sys

import pytest

from parallelvlm import VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.eval.scoring.summary import method_summary
from parallelvlm.models import Vlm

from support import sets
from support.devices import ON_CPU, TORCHRUN

QUESTIONS = [
    ("a.mp4", "Why?"),
    ("b.mp4", "Why?"),
    ("a.mp4", "And?"),
    ("gone.mp4", "Why?"),
    ("bad.mp4", "Why?"),
    ("b.mp4", "So?"),
]


@pytest.fixture(scope="module")
def table(tmp_path_factory, smol, clip, other_clip):
    """The answers to the first two questions are the model's own."""
    folder, decoder = tmp_path_factory.mktemp("set"), VideoSpecDecoder.from_pretrained(smol, "none")
    shutil.copy(clip, folder / "a.mp4"), shutil.copy(other_clip, folder / "b.mp4"), (folder / "bad.mp4").write_text("?")
    rows = [{"video": video, "question": question, "answer": "no"} for video, question in QUESTIONS]
    for row in rows[:2]:
        row["answer"] = decoder.generate(folder / row["video"], "Why?", num_frames=2, max_new_tokens=9).text
    (folder / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "set.jsonl"


@pytest.fixture(scope="module")
def command(table, smol):
    shared = ["--model", smol, "--num-frames=2", "--max-new-tokens=9", "--device=cpu"]
    return lambda out, *more, source=table: list(map(str, ["eval", source, "--out", out, *shared, *more]))


def read(out):
    samples = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    return json.loads((out / "summary.json").read_text()), samples


def outcome(out):
    """All but the timings."""
    summary, samples = read(out)
    results = [result for sample in samples for result in sample["results"].values()]
    answers = [
        (each.get("token_ids"), each["error"], each["correct"], each.get("first_token_seconds") is None)
        for each in results
    ]
    return [summary[key] for key in ("samples", "failed", "correct")], summary["methods"]["auto"]["chrf"], answers


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    assert main(command(out)) == 0
    return out


def test_failures_stay_in_the_denominator(unbroken):
    summary, samples = read(unbroken)
    assert [summary[key] for key in ("samples", "failed", "correct", "accuracy")] == [6, 2, 2, 2 / 6]
    assert (list(summary["methods"]), {"settings", "hardware", "versions"} < summary.keys()) == (["auto"], True)
    errors = [sample["results"]["auto"]["error"] for sample in samples[3:5]]
    assert ("no such file" in errors[0], "not a video" in errors[1]) == (True, True)
    assert (unbroken / "plots.png").read_bytes().startswith(b"\x89PNG")
    assert "| auto   | 33.3%" in (unbroken / "table.md").read_text()
    assert (
        json.loads((unbroken / "captions.jsonl").read_text().splitlines()[0])["pred"]
        == samples[0]["results"]["auto"]["text"]
    )


def test_a_comparison_with_sweeps_encodes_each_video_once_for_each_method(command, tmp_path, monkeypatch):
    encoded, encode = [], Vlm.encode
    monkeypatch.setattr(
        Vlm,
        "encode",
        lambda self, layout, *rest, **named: (
            encoded.append(layout.media[0].pictures) or encode(self, layout, *rest, **named)
        ),
    )
    assert main(command(tmp_path, "--methods=self,lookup,stock", "--keep-ratios=0.1,1", "--draft-sizes=2,4")) == 0
    summary, samples = read(tmp_path)
    methods = summary["methods"]
    assert list(methods)[3:] == ["self keep=1 size=4", "lookup size=2", "lookup size=4", "stock"]
    assert (summary["baseline"], encoded.count(2)) == ("stock", 2 * 6)
    assert [row["identical"] for row in methods.values()] == [1] * 6 + [None]
    assert methods["self keep=1 size=4"]["tokens_per_pass"] > methods["self keep=1 size=2"]["tokens_per_pass"] > 1
    for name in methods:
        timed = [sample["results"][name].get("first_token_seconds") is not None for sample in samples]
        assert timed == [True, True, False, False, False, False]
    for speedup in (methods["lookup size=2"][key] for key in ("decode_speedup", "end_to_end_speedup")):
        assert speedup["interval"][0] <= speedup["ratio"] <= speedup["interval"][1]


def test_speed_ups_are_of_totals_and_end_to_end_counts_only_cold_answers():
    def record(video, first, ours, stock, difference=None):
        common = {"error": None, "decoded_tokens": 10, "passes": 5, "correct": None, "first_difference": difference}
        times = {"ours": (first, ours), "stock": (first and 2 * first, stock)}
        results = {name: common | {"first_token_seconds": a, "decode_seconds": b} for name, (a, b) in times.items()}
        return {"sample": 7, "video": video, "answer": None, "results": results}

    records = [record("a", 3, 1, 4), record("a", None, 1, 4, {"index": 2, "gap": 0.01}), record("b", 3, 2, 4)]
    summary = method_summary(records, "ours", "stock", None)
    assert summary["decode_speedup"] == {"ratio": 3, "interval": [2, 4], "videos": 2}
    assert summary["end_to_end_speedup"]["ratio"] == pytest.approx(20 / 9)
    assert (summary["identical"], summary["differences"]) == (
        pytest.approx(2 / 3),
        [{"sample": 7, "index": 2, "gap": 0.01}],
    )


KILLED = """
import os, sys
from parallelvlm.cli import main
from parallelvlm.eval.ledger import Ledger
def add(self, process, sample, *rest, add=Ledger.add):
    add(self, process, sample, *rest)
    if sample == 5:
        os.truncate(path := self._folder / "0.jsonl", path.stat().st_size - 9)
        os.kill(os.getpid(), 9)
Ledger.add = add
main()
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_unbroken_one(command, unbroken, tmp_path, capsys):
    assert subprocess.run([sys.executable, "-c", KILLED, *command(tmp_path)]).returncode == -9
    before = (tmp_path / "ledger/0.jsonl").read_text()
    assert main(command(tmp_path, "--num-frames=3")) == 2
    assert "was begun with num_frames=2, not 3" in capsys.readouterr().err
    assert main(command(tmp_path)) == 0
    assert outcome(tmp_path) == outcome(unbroken)
    added = (tmp_path / "ledger/0.jsonl").read_text().removeprefix(before).strip().splitlines()
    assert [json.loads(line)["sample"] for line in added] == [5, 3, 4]


def test_a_limit_can_be_raised_and_a_mended_video_is_tried_again(command, table, unbroken, tmp_path):
    source = shutil.copytree(table.parent, tmp_path / "set") / table.name
    assert main(command(out := tmp_path / "out", "--limit=4", source=source)) == 0
    assert outcome(out)[0] == [4, 1, 2]
    shutil.copy(source.with_name("a.mp4"), source.with_name("gone.mp4"))
    assert main(command(out, source=source)) == 0
    assert outcome(out)[0] == [6, 1, 2]
    shutil.copy(source.with_name("b.mp4"), source.with_name("a.mp4"))
    assert main(command(out, source=source)) == 0
    assert outcome(out)[0] == [6, 1, 1], "an answer about a video that was replaced does not stand"
    source.write_text(source.read_text().replace("And?", "But?"))
    assert main(command(out, source=source)) == 2


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(command, unbroken, tmp_path):
    subprocess.run([*TORCHRUN, "-m", "parallelvlm", *command(tmp_path)], env=ON_CPU, check=True, timeout=300)
    assert outcome(tmp_path) == outcome(unbroken)
    assert len(list(tmp_path.glob("ledger/*.jsonl"))) == 2


def test_a_standard_set_from_the_hub_and_descriptions_of_it(command, clip, tmp_path, monkeypatch):
    sets.mlvu(root := tmp_path / "hub")
    shutil.copy(clip, root / "needle_1.mp4")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"sy1998/MLVU_dev": root}[name])
    assert (
        main(command(tmp_path / "a", source="MLVU"))
        == main(command(tmp_path / "b", "--describe", "--data", root, source="mlvu"))
        == 0
    )
    (choices, _), (descriptions, samples) = read(tmp_path / "a"), read(tmp_path / "b")
    assert [(each["samples"], each["failed"]) for each in (choices, descriptions)] == [(3, 1), (2, 1)]
    assert (descriptions["accuracy"], samples[0]["prompt"].startswith("Describe")) == (None, True)
    assert "| task_type | samples | auto" in (table := (tmp_path / "a/table.md").read_text())
    assert "3 samples, 3 in the accuracy" in table


def test_mistakes_get_a_line_and_lose_nothing(command, tmp_path, capsys):
    (tmp_path / "summary.json").write_text("mine")
    for more, source in [
        ((), "video-mmm"),
        (("--limit=0",), "rendered"),
        (("--keep-ratios=0.1,2",), "rendered"),
        ((), "rendered"),
    ]:
        assert main(command(tmp_path, *more, source=source)) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert (tmp_path / "summary.json").read_text() == "mine"


def test_precisions_are_compared_and_lossy_options_are_settings(command, tmp_path, capsys):
    assert main(command(tmp_path, "--methods=none,none-fast", "--limit=2", "--video-pruning-rate=0.5")) == 0
    lossy = [row["lossy"] for row in read(tmp_path)[0]["methods"].values()]
    assert lossy == [["video_pruning_rate"], ["precision", "video_pruning_rate"]]
    assert "none-fast is lossy: precision, video_pruning_rate." in capsys.readouterr().out
    for changed in ("--video-pruning-rate=0.25", "--skip-static", "--precision=fast"):
        assert main(command(tmp_path, "--methods=none,none-fast", "--video-pruning-rate=0.5", changed)) == 2
        assert f"was begun with {changed[2:].partition('=')[0].replace('-', '_')}=" in capsys.readouterr().err


def test_a_folder_from_before_the_lossy_options_resumes(command, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    settings = json.loads((out / "ledger/settings.json").read_text())
    for name in ("precision", "skip_static", "video_pruning_rate"):
        del settings[name]
    (out / "ledger/settings.json").write_text(json.dumps(settings | {"selector": "uv"}))  # which was the default
    (out / "ledger/0.jsonl").write_text((out / "ledger/0.jsonl").read_text().replace('"lossy": [], ', ""))
    assert (main(command(out)), outcome(out)) == (0, outcome(unbroken))
