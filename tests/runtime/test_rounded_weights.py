"""`weights="int8"` and `"int4"`: the model that they make, and that everything else still serves it."""

import copy
import json

import pytest
import torch

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.errors import OptionError
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix
from parallelvlm.options import WeightOptions
from parallelvlm.runtime.quantized import QuantizedExperts, QuantizedLinear
from parallelvlm.runtime.specs import Experts, GatedDelta

from support import tiny
from support.drafters import random_checkpoint

LENGTH = {"max_new_tokens": 16, "min_new_tokens": 16}


def load(folder, weights, drafter="none", *others, **options):
    return VideoSpecDecoder.from_pretrained(folder, drafter, *others, device="cpu", weights=weights, **options)


def round_in_place(weight, bits):
    rows, backend = weight.data.flatten(0, -2), CpuBackend()
    rounded = PackedMatrix(backend, [rows], [None]).rounded(backend, bits)(torch.eye(rows.shape[1])).T
    return torch.nn.Parameter(rounded.reshape(weight.shape).contiguous())


def with_rounded_weights(stock, family, bits):
    """Stock, in float32, with the values that the kernels hold. The embedding and the tower stay as they are."""
    other = copy.copy(stock)
    model = other.model = copy.deepcopy(stock.model)
    model.lm_head.weight = round_in_place(model.lm_head.weight, 8)
    layers = family.decoder(model).layers
    for layer in layers:
        mixer, mlp = layer.mixer, layer.mlp
        linears = [mixer.qkv, mixer.gate, mixer.output] if isinstance(mixer, GatedDelta) else [*mixer.projections]
        if isinstance(mlp, Experts):
            for name in ("gate_up_proj", "down_proj"):
                setattr(mlp.routed, name, round_in_place(getattr(mlp.routed, name), bits))
            mlp = mlp.shared
        is_edge = layer is layers[0] or layer is layers[-1]
        for linear in (*linears, *(mlp.projections if mlp else ())):
            linear.weight = round_in_place(linear.weight, 8 if is_edge and mlp and linear is mlp.down else bits)
    return other


@pytest.mark.families(*tiny.FAMILIES)
@pytest.mark.parametrize("bits", [8, 4])
def test_the_answer_is_stocks_on_the_rounded_weights(stock, decoder, video, bits, monkeypatch):
    monkeypatch.setattr("parallelvlm.runtime.backends.cpu.integer_backend", lambda _: None)  # it rounds inputs too
    ours = load(stock.folder, f"int{bits}")
    answer = ours.generate(video, "Why?", **LENGTH)
    reference = with_rounded_weights(stock, decoder._engine.target.family, bits)
    assert answer.token_ids == reference.answer(video, "Why?", **LENGTH)
    assert (answer.stats.lossy, ours.weight_bytes < decoder.weight_bytes) == (("weights",), True)


def test_integer_products_are_near_the_float_ones(smol, monkeypatch):
    def logits():
        stack = load(smol, "int4")._engine.target.stack
        return stack.extend(range(20), stack.new_state())

    integers = logits()
    monkeypatch.setattr("parallelvlm.runtime.backends.cpu.integer_backend", lambda _: None)
    assert 0 < (integers - (floats := logits())).norm() / floats.norm() < 0.1


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_drafters_batches_and_reuse_change_no_token(stock, decoder, video, tmp_path, weights, precision):
    random_checkpoint(decoder).save(tmp_path)  # it is made for the exact model
    plain = load(stock.folder, weights, precision=precision, prefill_cache_mb=0)
    wanted = [plain.generate(video, question, **LENGTH).token_ids for question in ("Why?", "Who?")]
    ours = load(stock.folder, weights, "block", tmp_path, precision=precision, draft_size=3)
    for drafter in ("block", "self", "auto", "quantized"):
        answers = ours.with_drafter(drafter).generate(video, ["Why?", "Who?"], **LENGTH)
        assert [answer.token_ids for answer in answers] == wanted
        assert drafter == "auto" or answers[0].stats.drafted_tokens
    assert answers[0].stats.lossy == ("precision",) * (precision == "fast") + ("weights",)


@pytest.mark.parametrize(("weights", "error"), [("int8", 0.008), ("int4", 0.11)])
def test_without_the_cpu_kernels_pytorch_rounds_it(stock, video, weights, error, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")
    exact, ours = load(stock.folder, None), load(stock.folder, weights)
    for name, module in ours._engine.target.model.named_modules():
        if isinstance(module, QuantizedLinear):
            wanted = stock.model.get_submodule(name).weight
            assert 0 < (module.weight - wanted).norm() / wanted.norm() < error
        elif isinstance(module, QuantizedExperts):
            routing = torch.randn(5, 48), torch.tensor([[0, 1], [2, 3], [1, 3], [3, 0], [2, 1]]), torch.rand(5, 2)
            wanted = stock.model.get_submodule(name)(*routing)
            assert 0 < (module(*routing) - wanted).norm() / wanted.norm() < 2.5 * error
    assert ours.weight_bytes < 0.6 * exact.weight_bytes
    answers = [ours.with_drafter(drafter).generate(video, "Why?", **LENGTH) for drafter in ("none", "quantized")]
    assert (answers[0].token_ids, answers[0].stats.lossy) == (answers[1].token_ids, ("weights",))


def test_a_stored_run_is_not_resumed_with_other_weights(smol, clip, tmp_path, capsys):
    command = [
        "batch",
        str(clip),
        "Why?",
        "--model",
        str(smol),
        "--max-new-tokens=2",
        "--out",
        str(tmp_path / "a.jsonl"),
    ]
    assert (main([*command, "--weights=int8"]), main([*command, "--weights=int4"]), main(command)) == (0, 2, 2)
    assert "was begun with weights=int8, not int4" in capsys.readouterr().err


def test_where_it_cannot_be_done_it_is_refused_by_name(smol):
    for options, problem in [
        ({"weights": "int3"}, "weights must be one of int8, int4"),
        ({"weights": "int8", "quantization_config": {"load_in_4bit": True}}, "cannot be used with .* bitsandbytes"),
    ]:
        with pytest.raises(OptionError, match=problem):
            VideoSpecDecoder.from_pretrained(smol, **options)


def test_gguf_is_refused_with_what_to_use(smol, tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "smolvlm"}))
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf", "someone/Model-GGUF", "someone/Model-GGUF:Q4_K_M"):
        with pytest.raises(ParallelVLMError, match=r'GGUF format.*weights="int4"'):
            VideoSpecDecoder.from_pretrained(name, local_files_only=True)


def test_off_the_cpu_an_evaluation_does_not_share_stocks_unrounded_weights(smol, monkeypatch):
    loaded = []
    monkeypatch.setattr(VideoSpecDecoder, "from_pretrained", lambda checkpoint, *_, **__: loaded.append(checkpoint))
    pool = ModelPool(str(smol), weights=WeightOptions(weights="int4"))
    vars(pool).update(device=torch.device("cuda"), dtype=torch.bfloat16)
    pool._base_decoder("exact")
    assert [checkpoint.weights.weights for checkpoint in loaded] == ["int4"]
