"""The promise: stock `generate`'s tokens, for every family, drafter and setting."""

import copy

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from parallelvlm import ParallelVLMError, Video, VideoSpecDecoder, load_video

from support import tiny

QUESTION = "What happens?"
LONG = {"max_new_tokens": 40, "min_new_tokens": 40}
SHORT = {"max_new_tokens": 16, "min_new_tokens": 16}  # where the prompt is what is tested
EIGHT = {"num_frames": 8, **LONG}


@pytest.fixture(scope="module")
def expected(stock, video):
    return stock.answer(video, QUESTION, **LONG)


@pytest.fixture(scope="module")
def always_right(decoder, stock):
    return decoder.with_drafter("small", stock.folder, keep_ratio=1, draft_size=5, schedule="sequential")


@pytest.mark.families(*tiny.FAMILIES)
def test_plain_decoding_from_a_file(decoder, stock, clip, expected):
    answer = decoder.generate(clip, QUESTION, **EIGHT)
    assert answer.token_ids == expected
    text = stock.tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.text == (text if answer.reasoning is None else text.partition("</think>")[2].lstrip("\n"))
    assert len(set(expected)) > 8, "the reference is too dull to tell engines apart"
    assert (answer.finish_reason, answer.stats.target_passes, answer.stats.drafted_tokens) == ("length", 39, 0)
    assert answer.stats.backend != "pytorch"


@pytest.mark.families(*tiny.FAMILIES)
def test_gaps_are_those_of_stock_logits(decoder, stock, video):
    inputs = stock.inputs(video, QUESTION)
    scores = stock.model.generate(**inputs, **LONG, output_scores=True, return_dict_in_generate=True).scores
    best = torch.cat(scores).topk(2).values
    assert decoder.generate(video, QUESTION, **LONG).gaps == pytest.approx(best[:, 0] - best[:, 1], abs=2e-3)


@pytest.mark.families(*tiny.DENSE)
@pytest.mark.parametrize("kernels", ["auto", "pytorch"])
def test_every_drafter_on_every_back_end(stock, clip, expected, kernels, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", kernels)
    plain = VideoSpecDecoder.from_pretrained(stock.folder, "none", keep_ratio=0.5, device="cpu")
    for drafter in ("auto", "lookup", "small", "self"):
        small = stock.model if drafter in ("auto", "small") else None
        size = None if drafter == "auto" else 3  # so that the clock has no say in whether it drafts
        answer = plain.with_drafter(drafter, small, draft_size=size).generate(clip, QUESTION, **EIGHT)
        assert answer.token_ids == expected, drafter
        assert (answer.stats.backend == "pytorch") == (kernels == "pytorch")
        assert drafter == "auto" or answer.stats.drafted_tokens > 0, drafter


@pytest.mark.families(*tiny.FAMILIES)
def test_a_drafter_that_is_always_right(always_right, clip, expected):
    answer = always_right.generate(clip, QUESTION, **EIGHT)
    assert answer.token_ids == expected
    assert answer.stats.accepted_tokens == answer.stats.drafted_tokens == sum(answer.drafted) == 32
    assert answer.stats.target_passes == 7


@pytest.mark.parametrize("schedule", ["sequential", "overlapped"])
def test_self_is_always_right_when_it_sees_everything(decoder, clip, expected, schedule):
    answer = decoder.with_drafter("self", keep_ratio=1, draft_size=4, schedule=schedule).generate(
        clip, QUESTION, **EIGHT
    )
    assert answer.token_ids == expected
    assert answer.stats.accepted_tokens == answer.stats.drafted_tokens > 24


@pytest.mark.families("smolvlm", "qwen3_5")
def test_a_drafter_that_is_never_right(decoder, stock, clip, expected):
    contrary = copy.deepcopy(stock.model)
    contrary.lm_head.weight = torch.nn.Parameter(-contrary.lm_head.weight)
    answer = decoder.with_drafter("small", contrary, keep_ratio=1, draft_size=3, schedule="sequential").generate(
        clip, QUESTION, **EIGHT
    )
    assert answer.token_ids == expected
    assert (answer.stats.accepted_tokens, answer.stats.target_passes) == (0, 39)
    assert answer.stats.drafted_tokens > 100


@pytest.mark.parametrize("drafter", ["small", "self"])
def test_a_drafter_in_between(decoder, stock, clip, expected, drafter):
    small = stock.folder if drafter == "small" else None
    answer = decoder.with_drafter(drafter, small, keep_ratio=0.75, draft_size=3).generate(clip, QUESTION, **EIGHT)
    assert answer.token_ids == expected
    assert 0 < answer.stats.accepted_tokens < answer.stats.drafted_tokens
    assert answer.stats.kept_visual_tokens == round(0.75 * answer.stats.visual_tokens)


@pytest.mark.families("smolvlm", "qwen3_5")
@pytest.mark.parametrize("length", [1, 2, 3, 7, 9])
def test_the_limit_falls_inside_a_block(always_right, clip, expected, length):
    answer = always_right.generate(clip, QUESTION, num_frames=8, max_new_tokens=length, min_new_tokens=length)
    assert (answer.token_ids, answer.finish_reason) == (expected[:length], "length")


def configured(stock, **settings):
    """The reference and an always-right decoder, over a model with these generation settings."""
    changed = copy.copy(stock)
    changed.model = copy.deepcopy(stock.model)
    for name, value in settings.items():
        setattr(changed.model.generation_config, name, value)
    options = {"draft_size": 5, "schedule": "sequential"}
    return changed, VideoSpecDecoder(changed.model, stock.processor, "small", stock.model, 1, **options)


@pytest.mark.families("smolvlm", "qwen3_5")
def test_any_eos_ends_an_accepted_block(stock, video, expected):
    place = next(index for index in range(2, 40) if index % 6 in (2, 3, 4) and expected[index] not in expected[:index])
    reference, decoder = configured(stock, eos_token_id=[0, expected[place]])
    answer = decoder.generate(video, QUESTION, max_new_tokens=40)
    assert answer.token_ids == reference.answer(video, QUESTION, max_new_tokens=40)
    assert (answer.token_ids[-1], answer.finish_reason, answer.drafted[-1]) == (expected[place], "stop", True)
    longer = {"max_new_tokens": 40, "min_new_tokens": place + 1}
    assert decoder.generate(video, QUESTION, **longer).token_ids == reference.answer(video, QUESTION, **longer)


@pytest.mark.families("smolvlm")
def test_a_repetition_penalty(always_right, stock, video, expected):
    penalised = stock.answer(video, QUESTION, repetition_penalty=1.7, **LONG)
    answer = always_right.generate(video, QUESTION, repetition_penalty=1.7, **LONG)
    assert answer.token_ids == penalised != expected
    assert answer.stats.accepted_tokens == answer.stats.drafted_tokens


@pytest.mark.families("smolvlm")
def test_the_checkpoints_generation_config_applies(stock, video, expected):
    for settings in (
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        {"suppress_tokens": [*stock.model.generation_config.suppress_tokens, expected[3]]},
        {"begin_suppress_tokens": [expected[0]]},
        {"bad_words_ids": [expected[4:6]]},
        {"sequence_bias": [[[expected[2]], -50.0]]},
        {"forced_eos_token_id": 5},
    ):
        reference, decoder = configured(stock, **settings)
        wanted = reference.answer(video, QUESTION, **LONG)
        assert decoder.generate(video, QUESTION, **LONG).token_ids == wanted != expected, settings


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"penalty_alpha": 0.6}, {"guidance_scale": 2.0}])
def test_an_unsupported_setting_is_refused_by_name(smol, video, setting):
    _, decoder = configured(tiny.load_stock(smol), **setting)
    with pytest.raises(ParallelVLMError, match=next(iter(setting))):
        decoder.generate(video, QUESTION)


@pytest.mark.families("smolvlm")
def test_a_stop_string(always_right, stock, video, expected):
    pieces = [stock.tokenizer.decode([token]) for token in expected]
    stop = next(piece for piece in pieces[2:] if piece.isascii() and piece.isalpha())
    wanted = stock.answer(video, QUESTION, stop_strings=[stop], tokenizer=stock.tokenizer, **LONG)
    answer = always_right.generate(video, QUESTION, stop_strings=stop, **LONG)
    assert (answer.token_ids, answer.finish_reason) == (wanted, "stop")
    assert len(wanted) < 40


@pytest.mark.families("smolvlm", "qwen3_5")
@pytest.mark.parametrize(("target_padding", "small_padding"), [(300, 0), (0, 300)])
def test_unequal_vocabulary_widths(checkpoint, family, video, target_padding, small_padding):
    stock = tiny.load_stock(checkpoint(family, padding=target_padding))
    small = checkpoint(family, padding=small_padding, layers=2, seed=5)
    decoder = VideoSpecDecoder.from_pretrained(stock.folder, "small", small, device="cpu")
    wanted = stock.answer(video, QUESTION, **LONG)
    assert decoder.generate(video, QUESTION, **LONG).token_ids == wanted
    assert (max(wanted) >= len(stock.tokenizer)) == bool(target_padding), "ids that the drafter lacks are emitted"
    sampled = {"do_sample": True, "seed": 1, "repetition_penalty": 1.2, **LONG}
    plain = decoder.with_drafter("none").generate(video, QUESTION, **sampled)
    assert decoder.generate(video, QUESTION, **sampled).token_ids == plain.token_ids


@pytest.mark.families("smolvlm", "qwen3_5")
@pytest.mark.parametrize("megabytes", [0, 100])
def test_video_a_then_b_then_a(stock, clip, other_clip, expected, megabytes):
    decoder = VideoSpecDecoder(stock.model, stock.processor, "small", stock.model, prefill_cache_mb=megabytes)
    other = stock.answer(load_video(other_clip), QUESTION, **SHORT)
    answers = [decoder.generate(path, QUESTION, num_frames=8, **SHORT).token_ids for path in (clip, other_clip, clip)]
    assert answers == [expected[:16], other, expected[:16]]
    assert other != expected[:16]


@pytest.mark.families(*tiny.DENSE)
@pytest.mark.parametrize("count", [2, 3, 5])
def test_frame_counts_and_a_system_prompt(decoder, stock, clip, count):
    wanted = stock.answer(load_video(clip, count), QUESTION, "Be brief.", **SHORT)
    assert decoder.generate(clip, QUESTION, num_frames=count, system="Be brief.", **SHORT).token_ids == wanted


@pytest.mark.families(*tiny.DENSE)
def test_frames_far_apart_in_time(decoder, stock, video):
    slow = Video(video.frames, [time * 20 for time in video.timestamps])
    assert decoder.generate(slow, QUESTION, **SHORT).token_ids == stock.answer(slow, QUESTION, **SHORT)


@pytest.mark.families(*tiny.DENSE)
def test_a_single_frame(always_right, clip):
    answer = always_right.generate(clip, QUESTION, num_frames=1, **SHORT)
    assert len(answer.kept) == 1
    assert answer.stats.accepted_tokens == answer.stats.drafted_tokens > 0


@pytest.mark.families(*tiny.DENSE)
def test_from_inputs_with_and_without_padding(always_right, stock, video, expected):
    inputs = stock.inputs(video, QUESTION)
    assert always_right.generate_from_inputs(inputs, **LONG).token_ids == expected
    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (3, 0))
    assert always_right.generate_from_inputs(inputs, **LONG).token_ids == expected


@pytest.mark.families(*tiny.DENSE)
@pytest.mark.parametrize("pictures", [0, 2])
def test_from_inputs_with_images_or_text_alone(decoder, stock, video, pictures):
    content = [*[{"type": "image"}] * pictures, {"type": "text", "text": QUESTION}]
    text = stock.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = {"images": [[Image.fromarray(frame) for frame in video.frames[:pictures]]]} if pictures else {}
    inputs = stock.processor(text=[text], **images, return_tensors="pt")
    wanted = stock.generate(inputs, **SHORT)
    for drafter, model in [("small", stock.model), ("self", None)]:
        answer = decoder.with_drafter(drafter, model, keep_ratio=0.5).generate_from_inputs(inputs, **SHORT)
        assert (answer.token_ids, answer.stats.drafted_tokens > 0) == (wanted, True), drafter


def test_a_model_that_was_passed_in_is_left_alone(stock, video, expected):
    before = {name: tensor.clone() for name, tensor in stock.model.state_dict().items()}
    modules = [(name, type(module)) for name, module in stock.model.named_modules()]
    assert VideoSpecDecoder(stock.model, stock.processor).generate(video, QUESTION, **LONG).token_ids == expected
    assert stock.answer(video, QUESTION, **LONG) == expected
    assert [(name, type(module)) for name, module in stock.model.named_modules()] == modules
    assert all(torch.equal(tensor, before[name]) for name, tensor in stock.model.state_dict().items())


@pytest.mark.families(*tiny.FAMILIES)
def test_a_model_that_we_loaded_is_not_held_twice(decoder):
    model = decoder._engine.target.model.base_model
    weights = [module.weight for module in model.modules() if type(module) is torch.nn.Linear]
    weights += [weight for name, weight in model.named_parameters() if ".experts." in name]
    assert weights
    assert not any(weight.numel() for weight in weights)


def test_a_checkpoint_with_missing_tensors_is_refused(checkpoint):
    weights = checkpoint("smolvlm", seed=77) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if "lm_head" not in name}, weights)
    with pytest.raises(ParallelVLMError, match=r"lacks 1 of its tensors, such as lm_head.*tie_word_embeddings"):
        VideoSpecDecoder.from_pretrained(weights.parent)


def test_a_hooked_layer_runs_as_itself(stock, video, expected):
    changed = copy.copy(stock)
    changed.model = copy.deepcopy(stock.model)
    mlp = changed.model.get_decoder().layers[1].mlp
    getattr(mlp, "shared_expert", mlp).down_proj.register_forward_hook(lambda _, __, out: -out)
    answer = VideoSpecDecoder(changed.model, stock.processor).generate(video, QUESTION, **LONG)
    assert answer.token_ids == changed.answer(video, QUESTION, **LONG) != expected


@pytest.mark.families(*tiny.FAMILIES)
def test_bfloat16_runs_on_the_reference_path(stock, video):
    decoder = VideoSpecDecoder.from_pretrained(stock.folder, "self", device="cpu", dtype="bfloat16")
    half = type(stock.model).from_pretrained(stock.folder, dtype=torch.bfloat16)
    inputs = stock.inputs(video, QUESTION).to(torch.bfloat16)
    answer = decoder.generate_from_inputs(inputs, **SHORT)
    wanted = half.generate(**inputs, **SHORT)[0, -16:].tolist()
    differences = [
        gap for gap, ours, theirs in zip(answer.gaps, answer.token_ids, wanted, strict=True) if ours != theirs
    ]
    assert answer.stats.backend == "pytorch"
    assert not differences or differences[0] < 0.3, "only a near tie may flip"


@pytest.mark.families(*tiny.DENSE)
def test_a_control_token_in_a_question_stays_text(decoder, stock, video):
    controls = ["<image>", "<video>", "<|im_end|>", "<|video_pad|>", "PVLMLITERAL0X"]
    question = "".join(f"What does {control} mean?{control}" for control in controls)
    target = decoder._engine.target
    ids, plain = (target.layout(video, text, text).ids.tolist() for text in (question, QUESTION))
    special = set(stock.tokenizer.added_tokens_decoder)
    assert [token for token in ids if token in special] == [token for token in plain if token in special]
    assert stock.tokenizer.decode(ids) == stock.tokenizer.decode(plain).replace(QUESTION, question)
    assert len(decoder.generate(video, question, **SHORT).token_ids) == 16
