"""A resumed training run is held to the videos and the model that its stored work was made from."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from parallelvlm.cli import main
from parallelvlm.system import folders
from parallelvlm.training import teacher

from support import tiny, training
from support.files import change_end
from support.training import arguments


@pytest.fixture
def train(smol, tmp_path, monkeypatch):
    """Runs the command on two videos of more than 64 kB. It gives the exit status, and those that it answered."""
    shutil.copytree(smol, tmp_path / "model")
    (tmp_path / "videos").mkdir()
    for seed, name in enumerate("ab"):
        with tiny.save_clip(tmp_path / f"videos/{name}.mp4", seed, count=6).open("ab") as file:
            file.write((70_008).to_bytes(4, "big") + b"free" + bytes(70_000))
    answered, make_shard = [], teacher.make_shard
    monkeypatch.setattr(teacher, "make_shard", lambda *given: answered.append(given[2].video) or make_shard(*given))
    monkeypatch.setattr("parallelvlm.training.run.decode_speed_ups", lambda *_: {})

    def run():
        answered.clear()
        more = "--epochs 0.1 --answers 4 --max-new-tokens 8"
        return main(arguments(tmp_path / "model", tmp_path / "videos", tmp_path / "out", more)), sorted(answered)

    return run


def fine_tune(model):
    """As a merged LoRA does, it leaves the embedding and the head alone."""
    weights = load_file(model / "model.safetensors")
    tuned = {name: weight * (2 if "q_proj" in name else 1) for name, weight in weights.items()}
    save_file(tuned, model / "tuned", {"format": "pt"})
    (model / "tuned").replace(model / "model.safetensors")


def test_a_change_late_in_a_video_is_refused_and_the_remedy_works(train, tmp_path, capsys):
    assert train() == (0, ["a.mp4", "b.mp4"])
    change_end(tmp_path / "videos/a.mp4")
    assert train() == (2, [])
    [shard] = (tmp_path / "out/data").glob("train-*.safetensors")
    assert f"a.mp4 has changed since {shard} was made from it" in capsys.readouterr().err
    shard.unlink()
    assert (train(), train()) == ((0, ["a.mp4"]), (0, []))


def test_new_weights_with_the_same_embedding_are_refused(train, tmp_path, capsys):
    assert train()[0] == 0
    fine_tune(tmp_path / "model")
    for stored in ("data", "state"):
        assert train() == (2, [])
        assert f"is not the model that {tmp_path / 'out' / stored} was begun with" in capsys.readouterr().err
        shutil.rmtree(tmp_path / "out" / stored)
    assert train() == (0, ["a.mp4", "b.mp4"])


def test_a_shape_head_is_held_to_its_model_too(smol, tmp_path, capsys):
    model, manifest = shutil.copytree(smol, tmp_path / "model"), training.write_manifest(tmp_path, 2)
    assert training.train(model, manifest, tmp_path / "out", "--epochs 1") == 0
    fine_tune(model)
    assert training.train(model, manifest, tmp_path / "out", "--epochs 1") == 2
    assert "differs in model.safetensors" in capsys.readouterr().err


@pytest.mark.parametrize("has_state", [True, False])
def test_a_run_with_no_hashes_that_counted_sidecars_as_videos_resumes(train, tmp_path, monkeypatch, has_state):
    (tmp_path / "videos/b.xml").write_text("<NonRealTimeMeta/>")  # as the last name, it is held out in place of b.mp4
    with monkeypatch.context() as patch:
        patch.setattr(folders, "is_sidecar", lambda *_: False)
        assert train() == (0, ["a.mp4", "b.mp4"])
    for made in ("data/inputs", "state/inputs" if has_state else "state"):
        shutil.rmtree(tmp_path / "out" / made)
    assert train() == (0, [])
    change_end(tmp_path / "videos/b.mp4")
    assert train() == (2, [])
