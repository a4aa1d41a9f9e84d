"""Each suite of `parallelvlm bench`, on tiny models. `locating` needs a head, and is tested with its training."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from parallelvlm.cli import main
from parallelvlm.eval.benchmarks import acceptance, fidelity, harness, lecture, lecture_video
from parallelvlm.eval.benchmarks.suites import SUITES
from parallelvlm.options import QUESTION, SELECTORS, RedundancyOptions
from parallelvlm.training.prompts import scene_prompts


@pytest.fixture
def bench(smol, capsys, monkeypatch):
    monkeypatch.setattr("parallelvlm.eval.machine.PROBE_BYTES", {"cpu": 1 << 20})

    def command(*arguments):
        status = main(["bench", *map(str, arguments), "--model", str(smol), "--max-new-tokens", "6"])
        return status, *capsys.readouterr()

    return command


def rows_of(out):
    """The table's rows, by its header. Every suite ends with the machine's line."""
    *lines, last = out.splitlines()
    assert "threads" in last and "torch" in last
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_help_lists_every_suite(capsys):
    for words in (["bench"], *(["bench", suite] for suite in SUITES)):
        with pytest.raises(SystemExit, match="0"):
            main([*words, "--help"])
    out = capsys.readouterr().out
    assert re.findall(r"^    ([a-z-]+)\s", out.partition("usage: parallelvlm bench answers")[0], re.M) == list(SUITES)
    assert re.findall(r"usage: parallelvlm bench ([a-z-]+)", out) == list(SUITES)


def test_methods_take_turns_in_alternating_order():
    calls = []
    methods = {name: lambda number, name=name: calls.append(name) or name * number for name in "ab"}
    assert harness.take_turns(methods, [1, 2, 3]) == {"a": ["a", "aa", "aaa"], "b": ["b", "bb", "bbb"]}
    assert "".join(calls) == "abbaab"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("batching --batch-sizes 2,0", "batch_sizes must be"),
        ("acceptance --methods stock,auto", "got 'stock'"),
        ("acceptance --methods auto", "needs a baseline"),
        ("serving --methods auto", "got 'auto'"),
        ("fidelity --variants prune=half", "a variant is"),
        ("fidelity --variants int8+int4", "a variant is"),
        ("fidelity --variants llama.cpp:Q9", "a kind of llama.cpp's must be"),
        ("pruning missing.mp4", "missing.mp4"),
        ("pruning", "draft"),
    ],
)
def test_a_mistake_gets_one_line(bench, arguments, problem):
    status, out, err = bench(*arguments.split())
    assert (status, out, len(err.splitlines()), problem in err) == (2, "", 1, True)


def test_bench_compares_every_method(bench, smol, clip, tmp_path):
    files = ["--json", tmp_path / "report.json", "--timeline", tmp_path / "trace.json"]
    status, out, err = bench(clip, "--draft-model", smol, "--no-memory", "--repeats", 2, *files)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, "leaving out block" in err) == (0, True)
    assert report["methods"].keys() >= {"stock", "stock-lookup", "none", "lookup", "self", "small", "auto"}
    assert all(f"| {name} " in out for name in [*report["methods"], "stock-bf16", "auto-fast"])
    assert all(
        row["equal_runs"] == 2 for name, row in report["methods"].items() if name not in ("stock-bf16", "auto-fast")
    )
    stock, ours = report["methods"]["stock"], report["methods"]["none"]
    assert stock["tokens_per_pass"] == ours["tokens_per_pass"] == 1
    assert ours["decode_speedup"] == pytest.approx(ours["tokens_per_second"] / stock["tokens_per_second"])
    assert report["floor"]["seconds"] > 0
    assert {"torch", "transformers"} <= report["versions"].keys()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(event["tid"], event["name"]) for event in events if event["ph"] == "X"} >= {(2, "prefill"), (3, "prefill")}


@pytest.mark.slow
def test_bench_measures_memory_in_a_process_of_its_own(bench, clip):
    assert json.loads(bench(clip, "--methods", "none", "--json")[1])["methods"]["none"]["peak_memory_gb"] > 0.1


def test_bench_never_overwrites_a_video(bench, clip):
    assert bench("--json", clip)[0] == 2


def test_bench_compares_precisions(bench, clip):
    methods = "--methods=stock,stock-bf16,none,none-fast"
    _, out, err = bench("answers", clip, "--device=cpu", methods, "--num-frames=1", "--no-memory", "--json")
    report = json.loads(out)
    assert [row["lossy"] for row in report["methods"].values()] == [[], [], [], ["precision"]]
    assert "none-fast is lossy: precision." in err
    assert not report["settings"].keys() & {"token", "suite"}


def test_acceptance_asks_what_training_never_does(bench, clip):
    asked = {question for own in acceptance.QUESTIONS.values() for question in own}
    assert not asked & {prompt.question for seed in "ab" for prompt in scene_prompts(5000, False, seed)}
    equal = {row["kind"]: row["equal to none's"] for row in rows_of(bench("acceptance", clip)[1])}
    assert equal == {kind: f"{len(own)} of {len(own)}" for kind, own in acceptance.QUESTIONS.items()}


def test_batching_gives_a_rate_for_each_size(bench, clip, monkeypatch):
    monkeypatch.setattr("parallelvlm.eval.benchmarks.batching.PAUSE_TOKENS", 50)
    out = bench("batching", clip, "--batch-sizes=1,9", "--repeats=1", "--num-frames=2")[1]
    rows = {row.pop("tokens/s, by requests at once"): row for row in rows_of(out)}
    assert {name: list(row) for name, row in rows.items()} == {"none": ["1", "9"], "auto": ["1", "9"]}
    assert "Longest pause" in out


@pytest.mark.slow
def test_serving_gives_the_server_and_the_engine_the_same_requests(bench, clip):
    out = bench("serving", clip, "--methods=exact,engine-exact", "--clients=1,2", "--requests=2")[1]
    rows = rows_of(out)
    assert [(row["clients"], row["method"]) for row in rows] == [
        (clients, method) for clients in "12" for method in ("exact", "engine-exact")
    ]
    assert len({(row["prompt"], row["answer"]) for row in rows[:2]}) == 1
    assert [row["throughput"] for row in rows[::2]] == ["1.00x"] * 2


def test_fidelity_is_measured_against_stock_float32(stock, video, decoder):
    exact = fidelity.decode(decoder._engine, video, RedundancyOptions(), 6)
    wanted = fidelity.stock_logits(stock.model, stock.inputs(video, QUESTION), exact.token_ids)
    torch.testing.assert_close(exact.logits, wanted, atol=2e-3, rtol=0)
    pool = fidelity.ModelPool(stock.folder, "cpu", "float32")
    results = fidelity.measure(pool, [video], ["stock-bf16", "fast", "fast+prune=0.5", "int8", "int4"], 6)
    (exact,), (bfloat16,), (fast,), (pruned,), (int8,), (int4,) = results.values()
    assert 0 < int8.divergence < int4.divergence
    assert 0 == exact.divergence < fast.divergence < pruned.divergence
    assert bfloat16.divergence > 0
    assert pruned.stats.visual_tokens == exact.stats.visual_tokens // 2


def test_fidelity_times_all_but_transformers(bench, clip):
    rows = rows_of(bench("fidelity", clip, "--variants=stock-bf16,prune=0.5")[1])
    assert {row["variant"]: row["visual tokens"] for row in rows} == {
        "exact": "128",
        "stock-bf16": "-",
        "prune=0.5": "64",
    }


def test_a_model_agrees_with_itself_until_it_is_pruned(bench, smol, clip):
    rows = rows_of(bench("pruning", clip, "--draft-model", smol)[1])
    assert {row["selector"]: row["keep 1"] for row in rows} == dict.fromkeys(SELECTORS, "100.0%")
    assert "100.0%" not in [row["keep 0"] for row in rows]


def test_real_sizes_saves_a_checkpoint_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(harness, "in_fresh_process", lambda function, *arguments: function(*arguments))
    command = ["bench", "real-sizes", str(tmp_path), "--shapes=tiny", "--max-new-tokens=3"]
    assert main([*command, "--methods=stock,none-fast"]) == 0
    tables, machine = capsys.readouterr().out.strip().rsplit("\n", 1)
    answers, costs = (rows_of(f"{table}\n{machine}") for table in tables.split("\n\n"))
    assert [row["method"] for row in answers] == ["stock", "none-fast"]
    assert [row["in turns"] for row in costs] == ["the memory floor", "a plain step", "a tree of 8 rows", "stock"]
    monkeypatch.setattr("parallelvlm.eval.benchmarks.real_sizes.save_checkpoint", None)
    assert main([*command, "--methods=none", "--rounded=int4"]) == 0
    assert "a plain step, int4" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "verdict"), [("It was $900.", "right"), ("9000", "wrong"), ("900,000", "wrong")])
def test_lecture_takes_only_the_whole_number_for_right(text, verdict):
    assert lecture._verdict(lecture.Question("speech", "How much?", "900"), SimpleNamespace(text=text)) == verdict


def test_lecture_renders_its_video_once_and_asks_both_ways(bench, tmp_path, monkeypatch):
    slides = [lecture_video.Slide(0, "One"), lecture_video.Slide(5, "Two"), lecture_video.Slide(10, "Three")]
    monkeypatch.setattr(lecture_video, "SLIDES", slides)
    monkeypatch.setattr(lecture_video, "SECONDS", 15)
    monkeypatch.setattr(
        lecture, "QUESTIONS", [lecture.Question("any", "Why?", ".*"), lecture.Question("no", "How?", "^$.")]
    )
    status, out, err = bench("lecture", tmp_path)
    rows = {name: rest for name, *rest in map(dict.values, rows_of(out))}
    assert (status, "rendering" in err, rows["frames"]) == (0, True, ["8", "3"])
    assert (rows["Why? (any)"], rows["How? (no)"]) == (["right"] * 2, ["wrong"] * 2)
    assert all(remark in (tmp_path / "lecture.srt").read_text() for remark in lecture_video.REMARKS.values())
    assert "rendering" not in bench("lecture", tmp_path)[2]


@pytest.mark.slow
def test_live_compares_a_ready_window_with_a_cold_call_and_with_the_server(bench, clip):
    rows = {row["Measurement"]: row["Result"] for row in rows_of(bench("live", clip)[1])}
    assert rows["Equal tokens, exact"] == rows["Equal tokens, fast"] == "1 of 1"
    assert rows["Frames a second, serve, exact"].endswith("(1.0x)")
    assert rows.keys() >= {"Frames a second, watch, fast", "Core seconds for a second, fast"}


def test_standing_counts_the_errors_at_each_threshold(smol, clip, tmp_path, capsys):
    window = {"video": str(clip), "start": 1, "frames": 2, "yes": ["Is it red?"], "no": ["Is it blue?", "Is it?"]}
    (labels := tmp_path / "labels.json").write_text(json.dumps({"windows": [window]}))
    assert main(["bench", "standing", str(labels), "--model", str(smol)]) == 0
    rows = rows_of(out := capsys.readouterr().out)
    assert (len(rows), "the misses of 1, and the false alarms of 2" in out) == (6, True)
    for row in rows:
        misses, alarms = zip(*(row[threshold].split(", ") for threshold in ("0.4", "0.5", "0.6", "0.7")), strict=True)
        assert (sorted(misses), sorted(alarms, reverse=True)) == (list(misses), list(alarms))


def test_long_context_gives_each_method_the_same_rows(bench, clip):
    status, out, _ = bench("long-context", clip, "--num-frames=16", "--drafters=self:uv:0.5,quantized")
    assert (status, out.count("1 of 1"), "a pruned 4-bit step" in out) == (0, 3, True)
    assert "DRAFTER:SELECTOR" in bench("long-context", "--drafters=self:uv")[2]


def test_checkpoints_compares_each_scheme_with_stock(bench, clip, tmp_path):
    rows = rows_of(bench("checkpoints", tmp_path, clip)[1])
    assert [row["answers equal to stock's"] for row in rows] == ["1 of 1"] * 4


def test_peak_gives_each_share(smol, clip, capsys, monkeypatch):
    for name, value in {"PEAK_ROUNDS": 1000, "PRODUCTS": 1, "ROWS": 8}.items():
        monkeypatch.setattr(f"parallelvlm.eval.benchmarks.peak.{name}", value)
    assert main(["bench", "peak", str(clip), "--model", str(smol), "--repeats=1"]) == 0
    shares = {row["in turns"]: row["share of the peak"] for row in rows_of(capsys.readouterr().out)}
    assert (shares["the peak"], {"the tower", "the prefill"} <= shares.keys()) == ("100%", True)
