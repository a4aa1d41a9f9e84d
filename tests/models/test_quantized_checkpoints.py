"""Checkpoints that are stored quantised: they run on our kernels, with the tokens of their dequantised weights."""

import functools
import importlib.util
import json
import logging
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.eval.benchmarks.checkpoints import load_dequantized, save_quantized
from parallelvlm.models.loading import Checkpoint
from parallelvlm.models.quantized.formats import LackingKernels, format_of
from parallelvlm.runtime.backends.cpu import PackedLayer

from support import adapters, quantized, tiny
from support.drafters import random_checkpoint

LENGTH = {"max_new_tokens": 12, "min_new_tokens": 12}
PEERS = Path(sys.prefix, "quantizers")  # from `make quantizers`


def load(folder, drafter="none", *others, **options):
    return VideoSpecDecoder.from_pretrained(folder, drafter, *others, **{"device": "cpu"} | options)


def tokens(decoder, video):
    return decoder.generate(video, "Why?", **LENGTH).token_ids


def is_packed(decoder):
    return all(isinstance(layer, PackedLayer) for layer in decoder._engine.target.stack.layers)


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    """saved(family, format) is the quantised folder, and stock on its values."""

    @functools.cache
    def make(family, format, also=()):
        narrow, wide = quantized.save(checkpoint(family), tmp_path_factory.mktemp(format), format, also)
        return narrow, tiny.Stock(wide)

    return make


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.families(*tiny.FAMILIES)
@pytest.mark.parametrize("format", ["awq", "gptq", "fp8"])
def test_the_tokens_are_stocks_on_the_dequantised_weights(saved, family, format, video, caplog, monkeypatch):
    folder, stock = saved(family, format)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    ours = load(folder)
    assert "UNEXPECTED" not in caplog.text
    answer = ours.generate(video, "Why?", **LENGTH)
    assert (answer.token_ids, answer.stats.lossy, is_packed(ours)) == (stock.answer(video, "Why?", **LENGTH), (), True)
    assert ours.weight_bytes < load(stock.folder).weight_bytes


@pytest.mark.parametrize("format", ["gptq", "gptq8", "fp8"])
def test_the_reference_and_a_device_map_give_those_tokens_too(saved, family, format, video, monkeypatch):
    folder, stock = saved(family, format)
    wanted = stock.answer(video, "Why?", **LENGTH)
    assert tokens(VideoSpecDecoder.from_pretrained(folder, "none", device_map="auto"), video) == wanted
    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")
    assert tokens(load(folder), video) == wanted


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("format", ["gptq", "fp8"])
def test_drafters_and_batches_change_no_token(saved, family, decoder, format, precision, video, tmp_path):
    folder, stock = saved(family, format)
    random_checkpoint(decoder).save(tmp_path)  # it is made for the model before it was quantised
    ours = load(folder, "block", tmp_path, precision=precision, draft_size=3)
    wanted = [ours.with_drafter("none").generate(video, question, **LENGTH).token_ids for question in ("Why?", "Who?")]
    for drafter in ("block", "self", "quantized"):
        answers = ours.with_drafter(drafter, keep_ratio=1).generate(video, ["Why?", "Who?"], **LENGTH)
        assert ([answer.token_ids for answer in answers], answers[0].stats.drafted_tokens > 0) == (wanted, True)
    assert answers[0].stats.accepted_tokens  # so the copy has the weights, in their order
    assert answers[0].stats.lossy == ("precision",) * (precision == "fast")
    first, exact = (each.generate(video, "Why?", max_new_tokens=1, logprobs=0) for each in (ours, load(stock.folder)))
    assert first.logprobs[0].logprob == pytest.approx(exact.logprobs[0].logprob, abs=0.3)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_quantised_tower_and_head(saved, video, precision):
    folder, stock = saved("llava", "gptq", ("lm_head.weight", "fc1.weight", "out_proj.weight"))
    ours, twin = load(folder, precision=precision), load(stock.folder, precision=precision)
    ids = torch.tensor([3, 300])
    assert torch.equal(ours._engine.target.stack.head_rows(ids), stock.model.lm_head.weight[ids])
    assert (
        tokens(ours, video)[: 12 if precision == "exact" else 1]
        == tokens(twin, video)[: 12 if precision == "exact" else 1]
    )


def test_an_adapter_stays_apart_from_the_quantised_weights(saved, video, tmp_path, monkeypatch):
    folder, stock = saved("qwen2_5", "awq")
    adapters.adapted(stock.folder, adapters.lora(["q_proj", "down_proj"])).model.save_pretrained(tmp_path)
    wanted = tokens(load(stock.folder, adapter=tmp_path), video)
    ours = load(folder, adapter=tmp_path)
    monkeypatch.setattr("parallelvlm.kernels.quantized.QuantizedWeight.dequantized", None)  # the kernels read them
    assert tokens(ours, video) == wanted != stock.answer(video, "Why?", **LENGTH)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_on_the_shared_expert_of_a_quantised_model(saved, video, tmp_path, use_dora):
    folder, stock = saved("qwen3_5_moe", "fp8")
    config = adapters.lora(r".*(shared_expert|experts)\.(gate|down)_proj$", use_dora=use_dora)
    adapters.adapted(stock.folder, config).model.save_pretrained(tmp_path)
    assert tokens(load(folder, adapter=tmp_path), video) == tokens(load(stock.folder, adapter=tmp_path), video)


def test_a_shared_expert_may_have_a_format_of_its_own(checkpoint, tmp_path, monkeypatch):
    """Rounded to 4 bits, it needs more scratch memory for many rows than the others do."""
    monkeypatch.setattr(quantized, "PROJECTION", re.compile("(?!.*shared)" + quantized.PROJECTION.pattern))
    stack = load(quantized.save(checkpoint("qwen3_5_moe"), tmp_path, "awq")[0], weights="int4")._engine.target.stack
    whole, state = stack.extend(torch.arange(1000) % 300, stack.new_state()), stack.new_state()
    parts = [stack.extend(ids, state) for ids in (torch.arange(1000) % 300).split(50)]
    torch.testing.assert_close(parts[-1], whole)


def test_weights_rounds_an_8_bit_checkpoint_and_leaves_a_4_bit_one(saved, video):
    folder, stock = saved("qwen3", "fp8")
    rounded, twin = (load(each, weights="int4") for each in (folder, stock.folder))
    assert rounded.weight_bytes < 0.8 * load(folder).weight_bytes
    assert tokens(rounded, video)[:2] == tokens(twin, video)[:2]  # whose edges are rounded again, to 8 bits
    folder, _ = saved("qwen3", "awq")
    assert load(folder, weights="int8").weight_bytes < load(folder).weight_bytes  # by the head


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", ["W8A16", "W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC"])
def test_compressed_tensors_as_its_library_saves_it(checkpoint, scheme, dtype, video, tmp_path):
    save_quantized(Checkpoint.open(checkpoint("qwen3", width=64)), scheme, tmp_path, dtype)
    stock = tiny.Stock(checkpoint("qwen3", width=64))
    stock.model = load_dequantized(tmp_path)
    ours = load(tmp_path)
    assert (tokens(ours, video), is_packed(ours)) == (stock.answer(video, "Why?", **LENGTH), True)


def test_compressed_tensors_runs_on_its_library_if_you_load_it_or_we_lack_it(checkpoint, video, tmp_path):
    save_quantized(Checkpoint.open(checkpoint("qwen3", width=64)), "W3A16", tmp_path, torch.float32)
    stock = tiny.Stock(tmp_path)
    own = tokens(tiny.decoder_of(stock), video)
    with pytest.warns(UserWarning, match="no kernels for compressed-tensors .* 3 bits, so .* own library") as caught:
        ours = load(tmp_path)
    assert (tokens(ours, video), len(caught)) == (own, 1)
    assert own == tiny.Stock(tmp_path).answer(video, "Why?", **LENGTH)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down_proj": {"bits": 2}}},
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}},
        {"load_in_4bit": True},
    ],
)
def test_other_kinds_are_left_to_their_libraries(settings):
    with pytest.raises(LackingKernels):
        format_of(settings)


def test_a_damaged_or_unknown_checkpoint_is_refused_by_name(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3", "fp8")[0], tmp_path / "model")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    scales = next(name for name in tensors if name.endswith("o_proj.weight_scale_inv"))
    quantized.declare(folder, {"quant_method": "unheard-of"})
    with pytest.raises(ParallelVLMError, match="quantised with unheard-of"):
        load(folder)
    config["text_config"]["intermediate_size"] = 80
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ParallelVLMError, match=r"gate_proj is \[72, 48\], and config.json says \[80, 48\]"):
        load(folder)
    for changed, problem in [({scales: torch.ones(7, 7)}, "o_proj does not fit"), ({}, "o_proj has no weight_scale")]:
        save_file(
            {name: each for name, each in tensors.items() if name != scales} | changed, folder / "model.safetensors"
        )
        with pytest.raises(ParallelVLMError, match=problem):
            load(folder)


def peer(path):
    """One module of a package whose own imports clash with ours."""
    if not (PEERS / path).exists():
        pytest.skip("needs `make quantizers`")
    spec = importlib.util.spec_from_file_location("peer", PEERS / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_awq_is_read_as_autoawq_reads_it():
    parts, _ = quantized.awq(torch.randn(40, 96))
    parts |= {
        name: torch.randint(-(2**31), 2**31, parts[name].shape, dtype=torch.int32) for name in ("qweight", "qzeros")
    }
    wanted = peer("awq/utils/packing_utils.py").dequantize_gemm(
        parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32
    )
    assert torch.equal(format_of(quantized.FORMATS["awq"][1]).read(parts).dequantized(), wanted.T)


@pytest.mark.parametrize("format", ["gptq", "gptq8"])
def test_gptq_is_read_as_autogptq_reads_it(format):
    quantize, settings = quantized.FORMATS[format]
    parts, _ = quantize(torch.randn(64, 96))
    layer = peer("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(
        settings["bits"], 32, 96, 64, False, weight_dtype=torch.float32
    )
    layer.load_state_dict(parts)
    assert torch.equal(format_of(settings).read(parts).dequantized(), layer(torch.eye(96)).T)


def test_block_fp8_is_read_as_transformers_reads_it(checkpoint, tmp_path):
    folder, _ = quantized.save(checkpoint("qwen3", width=64), tmp_path, "fp8")
    config = hf.FineGrainedFP8Config(weight_block_size=(32, 32), dequantize=True)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    theirs, tensors = model.get_decoder().layers[1].mlp.up_proj.weight, load_file(folder / "model.safetensors")
    parts = {name.rpartition(".")[2]: each for name, each in tensors.items() if "layers.1.mlp.up_proj" in name}
    assert torch.equal(format_of(quantized.FORMATS["fp8"][1]).read(parts).dequantized(), theirs)
