"""A decoder made from the caller's model never answers with weights that the model no longer has."""

import accelerate
import peft
import pytest
import torch
import transformers as hf
from torch import nn

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.runtime import weights

from support import tiny
from support.adapters import LONG, adapted, lora
from support.tiny import decoder_of

REFUSAL = "was changed after this decoder was made; make a new VideoSpecDecoder"
FRAMES = tiny.decoded_video(count=2)


@pytest.fixture
def own(smol):
    """A model that a test may change."""
    return tiny.Stock(smol)


def negated(model):
    return {name: -tensor for name, tensor in model.state_dict().items()}


def train(model, **options):
    model(input_ids=torch.arange(8)[None], labels=torch.arange(8)[None]).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, **options).step()


def projection(model):
    return model.get_decoder().layers[1].mlp.down_proj


@torch.no_grad()
def change_one_value(model):
    projection(model).weight[5, 7] = 9


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(negated(model)),
    "assign": lambda model: model.load_state_dict(negated(model), assign=True),
    "a training step": train,
    "a fused optimiser": lambda model: train(model, fused=True),
    "another type": lambda model: model.to(torch.bfloat16),
    "new data": lambda model: setattr(projection(model).weight, "data", -projection(model).weight.data),
    "one value": change_one_value,
    "a row of the data": lambda model: model.lm_head.weight.data[77].zero_(),
    "a column of the data": lambda model: projection(model).weight.data[:, 11].zero_(),
    "the tower's data": lambda model: model.model.vision_model.embeddings.patch_embedding.weight.data.neg_(),
    "a buffer": lambda model: model.get_decoder().rotary_emb.inv_freq.mul_(2),
    "more tokens": lambda model: model.resize_token_embeddings(400, mean_resizing=False),
    "a new head": lambda model: setattr(model, "lm_head", nn.Linear(48, model.lm_head.out_features, bias=False)),
    "a new bias": lambda model: setattr(projection(model), "bias", nn.Parameter(torch.ones(48))),
    "a layer less": lambda model: model.get_decoder().layers.pop(3),
    "a merged adapter": lambda model: peft.get_peft_model(model, lora(["q_proj"])).merge_and_unload(),
    "offloading": lambda model: accelerate.cpu_offload(model, "cpu"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_is_refused(own, change):
    decoder = decoder_of(own)
    decoder.generate(FRAMES, "Why?", max_new_tokens=1)
    CHANGES[change](own.model)
    with pytest.raises(ParallelVLMError, match=REFUSAL):
        decoder.generate(FRAMES, "Why?", max_new_tokens=1)


def test_every_way_in_refuses_and_a_new_decoder_has_the_new_weights(own):
    decoder = decoder_of(own)
    other, chat = decoder.with_drafter("quantized"), decoder.chat(FRAMES)
    before = chat.ask("Why?", **LONG).token_ids
    own.model.lm_head.weight.data.neg_()
    for ask in (
        lambda: other.generate(FRAMES, "Why?"),
        lambda: decoder.with_drafter("self"),
        lambda: chat.ask("And?"),
        lambda: decoder.generate_from_inputs(own.inputs(FRAMES, "Why?")),
        lambda: decoder.locate(FRAMES, "the ball"),
    ):
        with pytest.raises(ParallelVLMError, match=rf"lm_head\.weight {REFUSAL}"):
            ask()
    assert decoder_of(own).generate(FRAMES, "Why?", **LONG).token_ids == own.answer(FRAMES, "Why?", **LONG) != before


def test_with_drafter_refuses_before_it_runs_the_changed_model(own):
    own.model.bfloat16()
    decoder = decoder_of(own)
    own.model.half()
    with pytest.raises(ParallelVLMError, match=REFUSAL):
        decoder.with_drafter("self")


def test_inference_tensors_have_no_version_and_are_watched_too(own):
    with torch.inference_mode():
        own.model.load_state_dict(negated(own.model), assign=True)
    assert own.model.lm_head.weight.is_inference()
    decoder = decoder_of(own)
    assert decoder.generate(FRAMES, "Why?", **LONG).token_ids == own.answer(FRAMES, "Why?", **LONG)
    with torch.inference_mode():
        own.model.load_state_dict(negated(own.model))
    with pytest.raises(ParallelVLMError, match=REFUSAL):
        decoder.generate(FRAMES, "Why?")


def test_using_the_model_is_no_change(checkpoint, family):
    stock = tiny.Stock(checkpoint(family))
    stock.model.get_input_embeddings().weight.data[-1] = torch.nan  # a padding row, which is not equal to itself
    decoder = decoder_of(stock)
    stock.model(**stock.inputs(FRAMES, "Why?"))
    stock.model(input_ids=torch.arange(8)[None]).logits.sum().backward()
    stock.model.float().cpu().requires_grad_(False).tie_weights()
    assert decoder._engine.target.adapters.state() == decoder._engine.adapter_state


def test_offloaded_weights_are_watched_where_they_are_kept(checkpoint):
    own = tiny.Stock(checkpoint("qwen2_5"))
    kept, wanted = own.model.state_dict(), own.answer(FRAMES, "Why?", **LONG)
    accelerate.cpu_offload(own.model, "cpu", state_dict=kept)
    decoder = decoder_of(own)
    assert decoder.generate(FRAMES, "Why?", **LONG).token_ids == wanted
    with accelerate.utils.align_module_device(projection(own.model)):  # as while another thread runs the model
        assert decoder._engine.target.adapters.state() == decoder._engine.adapter_state
    assert decoder.generate(FRAMES, "Why?", **LONG).stats.reused_tokens > 0
    kept["model.language_model.layers.1.mlp.down_proj.weight"].neg_()
    with pytest.raises(ParallelVLMError, match=rf"layers\.1\.mlp\.down_proj\.weight {REFUSAL}"):
        decoder.generate(FRAMES, "Why?")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_layer_may_rearrange_its_own_weights(checkpoint, bits):
    pytest.importorskip("bitsandbytes")
    stock, config = tiny.Stock(checkpoint("qwen3", width=128)), hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    stock.model = type(stock.model).from_pretrained(stock.folder, quantization_config=config, device_map="cpu")
    decoder = decoder_of(stock)
    first, second = (decoder.generate(FRAMES, "Why?", max_new_tokens=2).token_ids for _ in range(2))
    assert first == second


def test_adapters_may_be_trained_swapped_and_merged_but_the_rest_may_not_change(smol):
    reference, answers = adapted(smol, lora(["q_proj", "down_proj"])), set()
    model, decoder = reference.model, decoder_of(reference)

    def swap():
        peft.set_peft_model_state_dict(model, {k: v.flip(0) for k, v in peft.get_peft_model_state_dict(model).items()})

    def change_an_adapted_layer():
        projection(model).base_layer.weight.data.neg_()

    for change in (bool, swap, lambda: train(model, fused=True), model.merge_adapter, change_an_adapted_layer):
        change()
        answer = decoder.generate(FRAMES, "Why?", **LONG)
        assert (answer.token_ids, answer.stats.reused_tokens) == (reference.answer(FRAMES, "Why?", **LONG), 0)
        answers.add(tuple(answer.token_ids))
    assert len(answers) == 4, "only the merge changes nothing"
    model.lm_head.weight.data.neg_()
    with pytest.raises(ParallelVLMError, match=REFUSAL):
        decoder.generate(FRAMES, "Why?")


def test_the_check_reads_a_row_and_a_column_and_nothing_of_a_model_that_is_ours(own, smol, monkeypatch):
    assert weights._sample(torch.zeros(300, 500)).nbytes == (300 + 500) * 4
    monkeypatch.setattr(weights, "_sample", lambda _: pytest.fail("a weight was read"))
    answer = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu").generate(FRAMES, "Why?", **LONG)
    assert answer.token_ids == own.answer(FRAMES, "Why?", **LONG)
