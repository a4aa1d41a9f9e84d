"""A damaged file or a full disk gets one line and exit status 2, and loses nothing that was stored."""

import json
import resource
import shutil
from contextlib import contextmanager

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from parallelvlm import ParallelVLMError
from parallelvlm.cli import main
from parallelvlm.drafting.block.checkpoint import BUNDLED, BlockCheckpoint
from parallelvlm.drafting.block.config import BlockConfig

from support import tiny, training


@contextmanager
def room_for(size):
    """The system then refuses a longer file, as it does when the disk fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    """Less the cache of digests, which a run may add to at any time."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".digests"}


def error_line(capsys):
    """The only one, and the last that was printed."""
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "error:" in line] == lines[-1:]
    return lines[-1]


@pytest.fixture(scope="module", params=["drafter", "head"])
def finished(request, smol, tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    manifest = training.write_manifest(root, 2)
    (root / "videos").mkdir()
    tiny.save_clip(root / "videos/a.mp4", 0, count=6)

    def train(out):
        if request.param == "head":
            return training.train(smol, manifest, out, "--epochs 1")
        return main(training.arguments(smol, root / "videos", out, "--epochs 0.3 --answers 4 --max-new-tokens 8"))

    assert train(root / "out") == 0
    return train, root / "out"


def resave(path, without):
    with safe_open(path, "pt") as file:
        metadata = {name: value for name, value in file.metadata().items() if name != "crc32"}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name not in without}, path, metadata)


TENSOR_DAMAGES = (
    lambda path: path.write_bytes(path.read_bytes()[:-100]),
    lambda path: path.write_bytes(path.read_bytes()[:-100] + b"\xff" * 100),
    lambda path: resave(path, {"visual", "norm.weight"}),
)
JSON_DAMAGES = (lambda path: path.write_text("{"), lambda path: path.write_text("[]"))


def test_a_damaged_file_of_a_training_run_is_named_and_the_remedy_works(finished, tmp_path, capsys):
    train, out = finished[0], shutil.copytree(finished[1], tmp_path / "out")
    shard, state = next(out.glob("data/*.safetensors")), out / "state/fit.safetensors"
    cases = [(path, damage) for path in (shard, state) for damage in TENSOR_DAMAGES]
    cases += [(out / "data/data.json", damage) for damage in JSON_DAMAGES]
    cases += [(out / name, JSON_DAMAGES[1]) for name in ("state/settings.json", "config.json")]
    for path, damage in cases:
        before = path.read_bytes()
        damage(path)
        stored = contents(out)
        assert train(out) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert (f"{path} is damaged" in line, "delete" in line, contents(out) == stored) == (True, True, True)
        path.write_bytes(before)
    weights = (out / "model.safetensors").read_bytes()
    shard.unlink(), state.unlink(), (out / "config.json").unlink(), (out / "model.safetensors").write_text("?")
    assert (train(out), (out / "model.safetensors").read_bytes() == weights) == (0, True)


def test_files_with_no_checksum_resume(finished, tmp_path):
    train, out = finished[0], shutil.copytree(finished[1], tmp_path / "out")
    for path in out.glob("*/*.safetensors"):
        resave(path, ())
    stored = contents(out)
    assert (train(out), contents(out) == stored) == (0, True)


def test_a_full_disk_while_training(finished, tmp_path, capsys):
    train, out = finished[0], shutil.copytree(finished[1], tmp_path / "out")
    for path in (out / "model.safetensors", out / "state/fit.safetensors", next(out.glob("data/*.safetensors"))):
        if path.parent != out:
            path.unlink()
        stored = contents(out)
        with room_for(2000):
            assert train(out) == 2
        assert f"cannot write {path}: file too large; free some space" in error_line(capsys)
        assert contents(out) == stored


def test_a_full_disk_while_evaluating(smol, clip, tmp_path, capsys):
    (tmp_path / "set.csv").write_text("video,question\n" + f"{clip},Why?\n" * 3)
    options = ["--model", smol, "--num-frames=2", "--max-new-tokens=4", "--device=cpu", "--methods=none"]
    command, out = list(map(str, ["eval", tmp_path / "set.csv", "--out", tmp_path / "out", *options])), tmp_path / "out"
    assert main([*command, "--limit=1"]) == 0
    ledger, plots = (out / "ledger/0.jsonl").read_bytes(), (out / "plots.png").read_bytes()
    (out / "ledger/0.jsonl").write_bytes(ledger := b"\n" * 9000 + ledger)  # so that it is the first to meet the limit
    with room_for(len(ledger) + 50):
        assert main(command) == 2
    assert f"cannot write {out / 'ledger/0.jsonl'}: file too large" in error_line(capsys)
    with room_for(4000):
        assert main([*command, "--limit=1"]) == 2
    assert (f"cannot write {out / 'plots.png'}" in error_line(capsys), (out / "plots.png").read_bytes()) == (
        True,
        plots,
    )
    assert (main(command), json.loads((out / "summary.json").read_text())["failed"]) == (0, 0)
    assert ((out / "ledger/0.jsonl").read_bytes().startswith(ledger), list(out.rglob("*.partial"))) == (True, [])


def test_a_full_disk_keeps_the_last_report_of_bench(smol, clip, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("parallelvlm.eval.machine.PROBE_BYTES", {"cpu": 1 << 20})
    (report := tmp_path / "report.json").write_text("{}")
    options = ["--model", smol, "--methods=none", "--no-memory", "--max-new-tokens=3", "--device=cpu", "--json", report]
    with room_for(100):
        assert main(list(map(str, ["bench", clip, *options]))) == 2
    assert (f"cannot write {report}" in error_line(capsys), contents(tmp_path)) == (True, {report: b"{}"})


def test_an_export_that_fills_the_disk_can_be_repeated(tmp_path, capsys):
    with room_for(4000):
        assert main(["export", "--out", str(tmp_path)]) == 2
    assert f"cannot write {tmp_path / 'model.safetensors'}: file too large" in error_line(capsys)
    assert main(["export", "--out", str(tmp_path)]) == 0


def test_new_weights_are_never_left_beside_an_old_config(tmp_path):
    BlockCheckpoint(BlockConfig({"old": 1}), {"a": load_file(BUNDLED / "model.safetensors")["norm.weight"]}).save(
        tmp_path
    )
    stored = contents(tmp_path)
    with room_for(4000), pytest.raises(ParallelVLMError, match=r"cannot write .*config\.json"):
        BlockCheckpoint(BlockConfig({"new": "x" * 5000}), {}).save(tmp_path)
    assert contents(tmp_path) == stored


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model.safetensors", "<html>"),
        ("config.json", "[]"),
        ("config.json", '{"dflash_config": {}, "parallelvlm": 3}'),
        ("model.safetensors.index.json", "{}"),
    ],
)
def test_a_damaged_drafter_is_named(tmp_path, capsys, name, text):
    (folder := shutil.copytree(BUNDLED, tmp_path / "drafter")).joinpath(name).write_text(text)
    assert main(["export", str(folder), "--out", str(tmp_path / "out")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert (str(folder / name) in line, "copy or download it again" in line) == (True, True)
