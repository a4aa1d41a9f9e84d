"""A resumed evaluation keeps the answers that still hold, and no others."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from parallelvlm import VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.eval.evaluate import Evaluator
from parallelvlm.eval.tables import table
from parallelvlm.resuming import digests

from support.files import change_end


class Folder:
    """A model, two videos of more than 64 kB, a set about them, and the command."""

    def __init__(self, root, smol, monkeypatch):
        self.root, self.model, self.out = root, shutil.copytree(smol, root / "model"), root / "out"
        for seed, name in enumerate("ab"):
            np.save(root / f"{name}.npy", np.random.default_rng(seed).integers(0, 256, (8, 64, 64, 3), np.uint8))
        (root / "set.csv").write_text("video,question\na.npy,Why?\nb.npy,Why?\n")
        self._asked, run = [], Evaluator.run

        def noted(evaluator, samples, wanted):
            self._asked.extend(number for numbers in wanted.values() for number in numbers)
            return run(evaluator, samples, wanted)

        monkeypatch.setattr(Evaluator, "run", noted)
        monkeypatch.setattr("parallelvlm.eval.outputs.plot", lambda *_: None)  # it takes longer than the rest

    def run(self, *more, frames=("--num-frames=2",)):
        """The exit status, and the samples that were asked."""
        self._asked.clear()
        options = ["--model", self.model, *frames, "--max-new-tokens=4", "--device=cpu", "--methods=none"]
        status = main(list(map(str, ["eval", self.root / "set.csv", "--out", self.out, *options, *more])))
        return status, sorted(self._asked)

    def samples(self):
        return [json.loads(line) for line in (self.out / "samples.jsonl").read_text().splitlines()]

    def forget_digests(self):
        """Leaves the ledger as the first release wrote it."""
        settings = json.loads((self.out / "ledger/settings.json").read_text())
        for name in ("model_files", "precision", "skip_static", "video_pruning_rate", "max_visual_tokens"):
            del settings[name]
        (self.out / "ledger/settings.json").write_text(json.dumps(settings))
        lines = map(json.loads, (self.out / "ledger/0.jsonl").read_text().splitlines())
        old = ({name: value for name, value in line.items() if name not in ("video_sha256", "lossy")} for line in lines)
        (self.out / "ledger/0.jsonl").write_text("".join("\n" + json.dumps(line) for line in old))
        (self.out / "ledger/0.digests").unlink(missing_ok=True)
        return settings


@pytest.fixture
def folder(tmp_path, smol, monkeypatch):
    return Folder(tmp_path, smol, monkeypatch)


def test_a_change_late_in_a_video_is_noticed_and_a_copy_is_not(folder, monkeypatch):
    monkeypatch.setattr(digests, "TICK_SECONDS", 0)
    read, sha256 = [], digests.sha256
    monkeypatch.setattr(digests, "sha256", lambda path: read.append(path.name) or sha256(path))
    assert folder.run() == (0, [0, 1])
    read.clear()
    assert (folder.run(), read) == ((0, []), [])
    change_end(folder.root / "b.npy")
    assert (folder.run(), read) == ((0, [1]), ["b.npy"])

    (folder.root / "a.npy").touch()
    folder.model = shutil.copytree(folder.model, folder.root / "copy", copy_function=shutil.copy)
    for name in ("README.md", "trainer_state.json", "optimizer.pt"):
        (folder.model / name).write_text("{}")
    (folder.out / "ledger/0.digests").write_text("[1, 2]\n\0")
    assert folder.run() == (0, [])
    (folder.root / "a.npy").unlink()
    assert (folder.run(), folder.samples()[0]["results"]["none"]["error"]) == ((0, []), None)


def test_a_video_that_was_replaced_and_then_deleted_keeps_its_last_answer(folder):
    assert folder.run() == (0, [0, 1])
    change_end(folder.root / "a.npy")
    assert folder.run() == (0, [0])
    samples = folder.samples()
    (folder.root / "a.npy").unlink()
    assert (folder.run(), folder.samples()) == ((0, []), samples)


def test_a_file_that_has_just_been_written_is_not_trusted_by_its_times(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_text("one")
    stamp = digests._stamp(path)
    monkeypatch.setattr(digests, "_stamp", lambda _: stamp)  # as where the clock has not ticked
    monkeypatch.setattr(digests, "TICK_SECONDS", 3600)
    before = digests.Digests(tmp_path, 0).of([path])
    path.write_text("two")
    assert digests.Digests(tmp_path, 0).of([path]) != before


def test_changed_files_of_a_model_or_a_draft_model_are_refused(folder, capsys):
    draft = shutil.copytree(folder.model, folder.root / "draft")
    weights = load_file(draft / "model.safetensors")
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, draft / shard, {"format": "pt"})
    (draft / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (draft / "model.safetensors").unlink()
    options = ("--methods=small", "--draft-model", draft)
    assert folder.run(*options) == (0, [0, 1])
    capsys.readouterr()
    for path in (folder.model / "model.safetensors", draft / "part-1.safetensors", folder.model / "tokenizer.json"):
        before = path.read_bytes()
        change_end(path) if path.suffix == ".safetensors" else path.write_bytes(before + b"\n")
        assert folder.run(*options) == (2, [])
        [line] = capsys.readouterr().err.splitlines()
        assert (f"{path.parent} is not the " in line, f"differs in {path.name};" in line) == (True, True)
        path.write_bytes(before)
    assert folder.run(*options) == (0, [])


def test_a_new_revision_on_the_hub_is_refused_only_if_it_changes_the_model(folder, monkeypatch, capsys):
    repository = folder.root / "cache/models--someone--tiny"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository / "refs").mkdir(parents=True)

    def publish(revision):
        (repository / "refs/main").write_text(revision * 40)
        return shutil.copytree(folder.model, repository / "snapshots" / (revision * 40))

    publish("a")
    assert folder.run("--model=someone/tiny") == (0, [0, 1])
    (publish("b") / "README.md").write_text("News")
    assert folder.run("--model=someone/tiny") == (0, [])
    change_end(publish("c") / "model.safetensors")
    assert folder.run("--model=someone/tiny") == (2, [])
    assert "differs in model.safetensors" in capsys.readouterr().err


def test_a_folder_with_no_digests_resumes_and_is_then_held_to_its_files(folder, capsys):
    assert folder.run("--limit=1") == (0, [0])
    assert folder.forget_digests()["questions"] == "62f9bd5e3e4e6b2d", "as the first release has it for this set"
    later = (folder.out / "ledger/settings.json").stat().st_mtime + 60
    os.utime(folder.model / "model.safetensors", (later, later))
    first = folder.samples()[0]["results"]["none"]["decode_seconds"]
    assert (folder.run(), folder.samples()[0]["results"]["none"]["decode_seconds"]) == ((0, [1]), first)
    assert f"no record of what was in {folder.model / 'model.safetensors'}, written" in capsys.readouterr().err
    change_end(folder.root / "a.npy")
    assert folder.run() == (0, [0])
    change_end(folder.model / "model.safetensors")
    assert folder.run() == (2, [])


def test_a_folder_with_no_digests_keeps_the_answers_that_its_unread_columns_do_not_change(folder):
    (folder.root / "set.csv").write_text("video,question\n" + "a.npy,Why?\n" * 3)
    assert folder.run() == (0, [0, 1, 2])
    folder.forget_digests()
    rows = "a.npy,Why?,,,so,\na.npy,Why?,x,y,B,\na.npy,Why?,,,,1\n"
    (folder.root / "set.csv").write_text("video,question,A,B,label,start\n" + rows)
    assert folder.run("--limit=1") == (0, [])
    assert folder.run() == (0, [1, 2])
    assert (folder.run(), [sample["answer"] for sample in folder.samples()]) == ((0, []), ["so", "B", None])
    assert "Accuracy is over the multiple-choice questions" in (folder.out / "table.md").read_text()


def test_each_row_is_answered_about_its_own_stretch(folder, clip, capsys):
    (folder.root / "set.csv").write_text(f"video,question,start,end\n{clip},Why?,,\n{clip},Why?,1,\n{clip},Why?,,0.5\n")
    assert folder.run("--start=0.5", "--end=1.5", "--max-new-tokens=12") == (0, [0, 1, 2])
    decoder, spans = (
        VideoSpecDecoder.from_pretrained(folder.model, "none", device="cpu"),
        [(0.5, 1.5), (1, None), (0, 0.5)],
    )
    wanted = [
        decoder.generate(clip, "Why?", num_frames=2, max_new_tokens=12, start=a, end=b).token_ids for a, b in spans
    ]
    assert [sample["results"]["none"]["token_ids"] for sample in folder.samples()] == wanted
    assert (len(set(map(tuple, wanted))), folder.samples()[1]["start"]) == (3, 1)
    (folder.root / "set.csv").write_text((folder.root / "set.csv").read_text().replace(",1,", ",1.1,"))
    assert folder.run("--start=0.5", "--end=1.5", "--max-new-tokens=12") == (2, [])
    assert "begun with other questions" in capsys.readouterr().err


def test_a_damaged_ledger_gets_one_line_and_damaged_outputs_are_written_again(folder, capsys):
    assert folder.run() == (0, [0, 1])
    settings, lines = folder.out / "ledger/settings.json", folder.out / "ledger/0.jsonl"
    damages = [(settings, text) for text in (b"", b"[]", b"{}", b"\xff", None)]
    damages += [(settings, json.dumps(json.loads(settings.read_text()) | {"model_files": 3}).encode())]
    damages += [(lines, lines.read_bytes() + b"\n" + line) for line in (b"[]", b'{"sample": 0}', b"<html>")]
    damages += [(lines, lines.read_bytes().replace(b'"passes": ', b'"passes": null, "x": '))]
    capsys.readouterr()
    for path, damaged in damages:
        before = path.read_bytes()
        path.unlink() if damaged is None else path.write_bytes(damaged)
        assert folder.run() == (2, [])
        [line] = capsys.readouterr().err.splitlines()
        assert (f"{path} is " in line, "restore it" in line or "delete its line" in line) == (True, True)
        assert damaged is None or path.read_bytes() == damaged
        path.write_bytes(before)
    samples = folder.samples()
    (folder.out / "samples.jsonl").write_bytes(b"\xff")
    assert (folder.run(), folder.samples()) == ((0, []), samples)


def test_control_characters_stay_out_of_tables():
    assert table(["a\x1b[2J"], [["b\nc"]]).splitlines()[::2] == [r"| a\x1b[2J |", r"| b\nc     |"]


def test_a_second_run_on_the_same_folder_is_refused(folder, monkeypatch, capsys):
    second, run = [], Evaluator.run

    def overlapped(*given):
        monkeypatch.setattr(Evaluator, "run", run)
        second.append(folder.run())
        return run(*given)

    monkeypatch.setattr(Evaluator, "run", overlapped)
    assert (folder.run(), second) == ((0, [0, 1]), [(2, [])])
    assert f"another run is writing to {folder.out}" in capsys.readouterr().err
    assert folder.run() == (0, [])


def test_every_method_gets_the_models_own_frames_unless_the_run_began_with_others(folder, checkpoint, clip):
    def answers():
        return [[own["token_ids"] for own in sample["results"].values()] for sample in folder.samples()]

    folder.model, options = checkpoint("qwen2_5"), {"max_new_tokens": 4}
    (folder.root / "set.csv").write_text(f"video,question\n{clip},Why?\n{clip},And?\n")
    decoder = VideoSpecDecoder.from_pretrained(folder.model, "none", device="cpu")
    for budget in (None, 50):
        flags = ["--methods=stock,none", *[f"--max-visual-tokens={budget}"] * bool(budget)]
        assert folder.run(*flags, frames=())[0] == 0
        wanted = decoder.generate(clip, ["Why?", "And?"], max_visual_tokens=budget, **options)
        assert answers() == [[answer.token_ids] * 2 for answer in wanted]
        shutil.rmtree(folder.out)
    assert folder.run("--limit=1", frames=["--num-frames=8"]) == (0, [0])
    folder.forget_digests()
    assert folder.run(frames=()) == (0, [1])
    assert answers()[1] == [decoder.generate(clip, "And?", num_frames=8, **options).token_ids]
