"""Adapters that were trained with added tokens give the tokens of the model that was trained."""

import peft
import pytest
import torch
from safetensors.torch import load, save_file

from parallelvlm import ParallelVLMError, VideoSpecDecoder

from support import tiny
from support.adapters import LONG, change_config, lora
from support.drafters import random_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers|vocabulary)")
QUESTION = "Is <new0> like <new1>?"
TABLES = ["embed_tokens", "lm_head"]
# From the ids of the new tokens to a config, and whether peft is told to save the embedding and the head whole.
KINDS = {
    "saved modules": (lambda _: lora(["q_proj"], modules_to_save=TABLES), False),
    "a saved embedding": (lambda _: lora(["q_proj"], modules_to_save=TABLES[:1]), False),
    "saved layers": (lambda _: lora(["q_proj"]), True),
    "adapted layers": (lambda _: lora(TABLES), True),
    "an adapted embedding": (lambda _: lora(TABLES[:1]), False),
    "an adapted head": (lambda _: lora(TABLES[1:]), False),
    "trainable tokens": (lambda ids: lora(["q_proj"], trainable_token_indices=ids), False),
    "trainable in both": (lambda ids: lora(["q_proj"], trainable_token_indices=dict.fromkeys(TABLES, ids)), False),
    "trainable tokens alone": (lambda ids: peft.TrainableTokensConfig(token_indices=ids), False),
    "untrained tokens": (lambda _: lora(["q_proj"]), False),
}


@pytest.fixture(scope="module")
def frames():
    return tiny.decoded_video(count=2)


def trained(folder, kind, out, multiple=None):
    """Adds two tokens as peft's guides do, and saves the adapter with the tokenizer. Returns the trained model."""
    stock, (config, saves_layers) = tiny.Stock(folder), KINDS[kind]
    stock.tokenizer.add_tokens(["<new0>", "<new1>"])
    torch.manual_seed(0)
    stock.model.resize_token_embeddings(len(stock.tokenizer), multiple)
    stock.model = peft.get_peft_model(stock.model, config(stock.tokenizer.encode("<new0><new1>"))).eval()
    for name, weight in stock.model.named_parameters():
        if weight.requires_grad or (saves_layers and any(table in name for table in TABLES)):
            weight.data += 0.2 * torch.randn_like(weight)
    stock.model.save_pretrained(out, save_embedding_layers=bool(saves_layers))
    stock.tokenizer.save_pretrained(out)
    return stock


def assert_same(decoder, reference, frames):
    answer = decoder.generate(frames, QUESTION, **LONG)
    inputs = reference.inputs(frames, QUESTION)
    assert answer.stats.prompt_tokens == inputs["input_ids"].shape[1]
    assert answer.token_ids == reference.generate(inputs, **LONG)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"], ids=["own head", "tied head"])
def test_a_larger_vocabulary(checkpoint, family, frames, tmp_path, kind):
    reference = trained(checkpoint(family, padding=0), kind, tmp_path)
    assert_same(VideoSpecDecoder.from_pretrained(tmp_path, "none", device="cpu"), reference, frames)


@pytest.mark.parametrize("multiple", [None, 64], ids=["less padding", "more padding"])
def test_a_padded_vocabulary_with_each_drafter(checkpoint, smol, frames, tmp_path, multiple):
    reference = trained(smol, "saved modules", tmp_path / "lora", multiple)
    reference.processor.save_pretrained(tmp_path / "lora")
    decoder = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu", adapter=tmp_path / "lora")
    random_checkpoint(decoder).save(tmp_path / "block")
    for drafter, model in [("quantized", None), ("small", smol), ("block", tmp_path / "block")]:
        assert_same(decoder.with_drafter(drafter, model, draft_size=3), reference, frames)


def test_the_names_that_transformers_4_had(checkpoint, frames, tmp_path):
    reference = trained(checkpoint("qwen2_5", padding=0), "trainable in both", tmp_path)
    path, ids = tmp_path / "adapter_model.safetensors", reference.tokenizer.encode("<new0><new1>")
    save_file({name.replace(".language_model", ""): value for name, value in load(path.read_bytes()).items()}, path)
    change_config(tmp_path, trainable_token_indices={"model.embed_tokens": ids, "lm_head": ids})
    assert_same(VideoSpecDecoder.from_pretrained(tmp_path, "none", device="cpu"), reference, frames)


def test_a_token_for_padding_keeps_the_vocabulary_and_so_the_trained_drafter(checkpoint, tmp_path):
    stock = tiny.Stock(checkpoint("qwen2_5", padding=0))
    random_checkpoint(VideoSpecDecoder(stock.model, stock.processor, "none")).save(tmp_path / "block")
    peft.get_peft_model(stock.model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    stock.tokenizer.add_special_tokens({"pad_token": "<pad>"})
    stock.tokenizer.save_pretrained(tmp_path)
    decoder = VideoSpecDecoder.from_pretrained(tmp_path, "block", tmp_path / "block", device="cpu")
    assert decoder.processor.tokenizer.pad_token_id == decoder._engine.target.stack.vocabulary


def test_an_adapter_for_a_model_with_far_fewer_tokens_is_refused(checkpoint, tmp_path):
    stock = tiny.Stock(checkpoint("qwen2_5"))
    stock.model.resize_token_embeddings(300)
    peft.get_peft_model(stock.model, lora(["q_proj"], modules_to_save=TABLES)).save_pretrained(tmp_path)
    with pytest.raises(ParallelVLMError, match="has weights for 300 tokens, but the model uses token ids up to 346"):
        VideoSpecDecoder.from_pretrained(tmp_path, device="cpu")


def test_an_adapter_of_another_width_is_refused_with_the_tensor_that_does_not_fit(checkpoint, tmp_path):
    trained(checkpoint("qwen3", width=128), "untrained tokens", tmp_path)
    with pytest.raises(ParallelVLMError, match=r"size mismatch for \S*q_proj\.lora_A.*\[4, 128\].*\[4, 48\]"):
        VideoSpecDecoder.from_pretrained(checkpoint("qwen3"), device="cpu", adapter=tmp_path)


def test_an_offloaded_embedding_cannot_be_resized(checkpoint, tmp_path):
    trained(checkpoint("qwen2_5"), "saved layers", tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ParallelVLMError, match="resizes the embedding and the head, which cannot be offloaded"):
        VideoSpecDecoder.from_pretrained(tmp_path, device_map=places)
