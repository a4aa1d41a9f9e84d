"""The `mtp` and `eagle` drafters. test_eagle_peer.py compares their logits with an independent implementation's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import GenerationConfig

from parallelvlm import VideoSpecDecoder
from parallelvlm.drafting import Draft, heads
from parallelvlm.drafting.eagle.config import EagleConfig
from parallelvlm.drafting.eagle.drafter import chain_with_runner_ups
from parallelvlm.drafting.eagle.model import EagleModel
from parallelvlm.drafting.trees import TreeRecord
from parallelvlm.engine.device_sampling import DeviceSampler
from parallelvlm.engine.sampling import Sampler
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.options import GenerationOptions
from parallelvlm.runtime import ops
from parallelvlm.runtime.stack import TextStack

from support import eagles, quantized, tiny
from support.drafters import random_checkpoint
from support.sampling import PENALISED

LONG = {"max_new_tokens": 40, "min_new_tokens": 40}
SHORT = {"max_new_tokens": 10, "min_new_tokens": 10}
SAMPLED = {"do_sample": True, "seed": 5, "temperature": 0.8, "top_k": 10, "top_p": 0.9, "repetition_penalty": 1.3}
CLOSE = {"atol": 2e-3, "rtol": 1e-3}
KINDS = [("mtp", "qwen3_5"), ("mtp", "qwen3_5_moe"), ("eagle", "smolvlm"), ("eagle", "qwen3")]
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}


@pytest.fixture(scope="module", params=KINDS[::3], ids="-".join)
def agreeing(request, checkpoint, tmp_path_factory):
    """The arguments of `from_pretrained` for a target and a drafter that were built to agree."""
    (name, family), folder = request.param, tmp_path_factory.mktemp("agreeing")
    model = eagles.save_predictable(checkpoint(family), folder / "target")
    if name == "mtp":
        return eagles.save_with_mtp(folder / "target", folder / "both", eagles.agreeing_mtp(model)), name, None
    text, tensors = model.config.get_text_config(), eagles.agreeing_eagle(model)
    return folder / "target", name, eagles.save_eagle(folder / "eagle", text, tensors, norm_before_residual=True)


@pytest.fixture(scope="module", params=KINDS[1:], ids="-".join)
def noisy(request, checkpoint, tmp_path_factory):
    """The same with random weights, which make every row of the context count."""
    (name, family), folder = request.param, tmp_path_factory.mktemp("noisy")
    if name == "mtp":
        return eagles.save_with_mtp(checkpoint(family), folder), name, None
    text, layer = (
        eagles.text_config(checkpoint(family)),
        MROPE if family == "qwen3" else {"sliding_window": 30, "use_sliding_window": True},
    )
    return checkpoint(family), name, eagles.save_eagle(folder, text, layout="specforge", layer=layer)


@pytest.fixture(scope="module")
def with_mtp(checkpoint, tmp_path_factory):
    return eagles.save_with_mtp(checkpoint("qwen3_5"), tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def even_costs(monkeypatch):
    """No timing decides what is drafted."""
    monkeypatch.setattr("parallelvlm.drafting.registry.time_passes", lambda *_: {1: 1e3, 64: 1e3})
    monkeypatch.setattr("parallelvlm.drafting.costs.PassCosts.record", lambda *_: None)


def load(arguments, **options):
    return VideoSpecDecoder.from_pretrained(*arguments, device="cpu", **options)


@pytest.mark.parametrize("rules", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_one_that_agrees_gives_over_two_tokens_a_pass(agreeing, video, even_costs, rules):
    folder, name, draft_model = agreeing
    decoder = load((folder, "auto", draft_model))
    answer = decoder.generate(video, "Why?", **LONG, **rules)
    if rules:
        assert answer.token_ids == decoder.with_drafter("none").generate(video, "Why?", **LONG, **rules).token_ids
    else:
        assert answer.token_ids == tiny.load_stock(folder).answer(video, "Why?", **LONG)
    alone = decoder.with_drafter(name).generate(video, "Why?", **LONG, **rules)
    assert (alone.token_ids, len(set(alone.token_ids)) > 3) == (answer.token_ids, True)
    for stats in (answer.stats, alone.stats):
        assert (stats.drafter, stats.tokens_per_pass > 2) == (name, True)


def test_batches_and_constraints_get_the_plain_tokens(agreeing, video):
    decoder = load(agreeing, draft_size=4)
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    requests = [
        {"video": video, "question": "Why?", **SHORT},
        {"video": video, "question": "And then?", **SHORT, **SAMPLED},
        {"video": tiny.decoded_video(2, 4), "question": "Why?", "json_schema": schema, "max_new_tokens": 20},
        {"messages": [{"role": "user", "content": "No video."}], **SHORT},
    ]
    answers, wanted = (each.generate_batch(requests) for each in (decoder, decoder.with_drafter("none")))
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in wanted]
    assert all(answer.stats.accepted_tokens > 3 for answer in answers)


def test_on_a_card_nothing_is_read_before_the_targets_pass(agreeing, video, even_costs, monkeypatch):
    decoder = load(agreeing, draft_size=6)
    wanted = decoder.generate(video, "Why?", **LONG, **SAMPLED).token_ids
    monkeypatch.setattr(TextStack, "queues", True)
    in_transit, send, receive, wait = set(), ops.AsyncHostCopy.__init__, ops.AsyncHostCopy.open, DeviceSampler.read
    monkeypatch.setattr(ops.AsyncHostCopy, "__init__", lambda it, *tensors: send(it, *tensors) or in_transit.add(it))
    monkeypatch.setattr(
        ops.AsyncHostCopy, "open", lambda it: pytest.fail("a wait") if it in in_transit else receive(it)
    )
    monkeypatch.setattr(DeviceSampler, "read", lambda *arguments: (wait(*arguments), in_transit.clear())[0])
    monkeypatch.setattr(torch.Tensor, "__float__", lambda it: pytest.fail("a wait"))
    monkeypatch.setattr(Sampler, "pick", lambda *_: (wanted[0], 1.0))  # the host picks the first token alone
    monkeypatch.setattr(Sampler, "check_finite", lambda *_: None)
    answer = decoder.generate(video, "Why?", **LONG, **SAMPLED)
    assert (answer.token_ids, answer.stats.tokens_per_pass > 2) == (wanted, True)


def logits_of(monkeypatch, decoder, wanted, **request):
    with monkeypatch.context() as patch:
        rounds = eagles.record_rounds(patch, wanted)
        answer = decoder.generate(**request, **SHORT)
    assert answer.token_ids == wanted
    return answer, [logits for *_, logits in rounds]


def test_a_context_from_the_prefix_cache_is_the_one_made_afresh(noisy, video, monkeypatch):
    """For a second question, a later turn, and a turn that adds a picture."""
    eagles.without_rounding(monkeypatch)
    cached, fresh = (load(noisy, keep_ratio=1, draft_size=4, prefill_cache_mb=size) for size in (100, 0))
    plain = fresh.with_drafter("none")

    def turn(*content):
        return {
            "role": "user",
            "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in content],
        }

    clip, picture = {"type": "video", "video": video}, {"type": "image", "image": tiny.pictures(3, 1)[0]}
    said = {"role": "assistant", "content": "A red ball rolls over the green grass."}
    opening = [turn(clip, "Describe this video in detail. Why?"), said]
    conversations = [
        [turn(clip, "Describe this video in detail. What happens?")],
        opening[:1],
        [*opening, turn("And then?")],
        [*opening, turn("And then?"), said, turn(picture, "Why?")],
        [*opening, turn("And then?"), said, turn(picture, "And?")],
    ]
    for number, messages in enumerate(conversations):
        wanted = plain.generate(messages=messages, **SHORT).token_ids
        (answer, logits), (_, afresh) = (
            logits_of(monkeypatch, each, wanted, messages=messages) for each in (cached, fresh)
        )
        assert (answer.stats.reused_tokens > answer.stats.visual_tokens / 2) == (number > 0)
        torch.testing.assert_close(logits, afresh, **CLOSE)


def test_pruning_shortens_its_context_and_the_first_token_waits_for_no_step(noisy, video, monkeypatch):
    monkeypatch.setattr(EagleModel, "step", lambda *_: pytest.fail("a step"))
    decoder, rows = load(noisy), []
    for keep_ratio in (0, 0.25, 1):
        chat = decoder.with_drafter(noisy[1], keep_ratio=keep_ratio).chat(video)
        stats = chat.ask("Why?", max_new_tokens=1).stats
        (prefix,) = chat._session.engine.prefixes._in_use.values()
        rows.append(prefix.built.drafters[noisy[1]].rows)
    assert rows[2] == prefix.built.layout.end
    assert [count - rows[0] for count in rows] == [0, stats.visual_tokens // 4, stats.visual_tokens]


@pytest.mark.parametrize("kernels", ["auto", pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])])
def test_each_back_end_gives_the_references_logits(noisy, monkeypatch, even_costs, kernels):
    request, device = {"video": tiny.decoded_video(count=2), "question": "Why?"}, "cpu"
    if kernels == "triton" and torch.cuda.is_available():
        device = "cuda"
        monkeypatch.setattr("parallelvlm.drafting.heads.Int4Linear", lambda linear: linear)
        monkeypatch.setenv("PARALLELVLM_EAGER", "1")  # the logits are recorded inside the step

    def logits_on(choice):
        monkeypatch.setenv("PARALLELVLM_KERNELS", choice)
        decoder = VideoSpecDecoder.from_pretrained(*noisy, 0.5, device, "float32", draft_size=4)
        assert decoder._models[noisy[1]].stack.backend == decoder._engine.target.stack.backend
        return logits_of(monkeypatch, decoder, wanted, **request)[1]

    wanted = tiny.load_plain(noisy[0]).generate(**request, **SHORT).token_ids
    reference, rounded = logits_on("pytorch"), logits_on(kernels) if kernels == "auto" else None
    eagles.without_rounding(monkeypatch)
    torch.testing.assert_close(logits_on(kernels), reference, **CLOSE)
    if rounded:  # only the first steps, since a chain may then go another way
        errors = [
            (ours[0] - theirs[0]).norm() / theirs[0].norm() for ours, theirs in zip(rounded, reference, strict=True)
        ]
        assert max(errors) < 0.2


@pytest.mark.parametrize("kernels", ["auto", "pytorch"])
def test_a_step_reads_the_blocks_of_the_vocabulary_that_the_text_uses(with_mtp, monkeypatch, kernels):
    monkeypatch.setenv("PARALLELVLM_KERNELS", kernels)
    monkeypatch.setattr(heads, "BLOCK", 32)
    monkeypatch.setattr(heads, "BLOCKS_READ", 3)
    decoder = load((with_mtp, "mtp"))
    blocked, stack = decoder._models["mtp"].head, decoder._engine.target.stack
    last = (stack.vocabulary - 1) // 32
    hidden = torch.randn(1, 48, generator=torch.Generator().manual_seed(0))
    for text, blocks in [([5], [0, 1, 2]), ([200, 5], [0, 1, 6]), ([200] * 9 + [100, 32 * last] * 99, [0, 3, last])]:
        tokens, logits = blocked.after(text)
        assert tokens.tolist() == [token for token in range(stack.vocabulary) if token // 32 in blocks]
        exact = stack.head(hidden)[:, tokens].detach()
        assert (logits(hidden) - exact).norm() < 0.15 * exact.norm()
    assert len(blocked._made) == 6


@given(seed=st.integers(0, 999), levels=st.integers(1, 6), size=st.integers(1, 30))
def test_the_tree_has_the_likeliest_nodes_of_the_chain_and_its_runner_ups(seed, levels, size):
    odds = torch.randn(levels, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).softmax(1)

    def branches(level):
        for place in range(4) if level < levels else ():
            yield 4 * level + place, float(odds[level, place]), levels if place else level + 1

    tokens, parents, chances = chain_with_runner_ups(torch.arange(4 * levels).view(-1, 4), odds, size)
    wanted = Draft.grow(0, branches, size)
    assert (tokens.tolist(), parents.tolist()) == (wanted.tokens, wanted.parents)
    assert chances.tolist() == pytest.approx(wanted.chances)


def test_dearer_steps_and_rows_make_a_shallower_tree(agreeing, video, even_costs, monkeypatch):
    def least_chance(step, row):
        record = TreeRecord()
        for _ in range(5):
            record.cost.add(3 * step)
            record.steps.add(3)
        return record.outlook(8, [1 + row * max(rows - 1, 0) for rows in range(10)], is_sized=False).least_chance

    assert least_chance(0.02, 0.01) < least_chance(0.2, 0.01) < least_chance(0.2, 0.2) < 0.5
    outlook, passes = TreeRecord.outlook, []
    for least in (0, 2):
        monkeypatch.setattr(
            TreeRecord, "outlook", lambda *a, least=least, **k: outlook(*a, **k)._replace(least_chance=least)
        )
        passes.append(load(agreeing).generate(video, "Why?", **LONG).stats.target_passes)
    assert passes[0] < 20 <= passes[1] < 30


@pytest.mark.parametrize("rules", [PENALISED, SAMPLED], ids=["greedy", "sampled"])
def test_rescoring_the_candidates_foresees_the_pick(rules):
    sampler, right = Sampler(GenerationConfig(), GenerationOptions(**rules), range(40), None, 100), 0
    for seed in range(50):
        logits = 2 * torch.randn(100, generator=torch.Generator().manual_seed(seed))
        answer, best = list(range(50, 50 + seed)), logits.topk(16)
        scores = sampler.rescore(best.values, best.indices, seed, sampler.repeats(answer))
        right += best.indices[scores.argmax()] == sampler.pick(logits, answer)[0]
    assert right >= 47
    # A tensor on the meta device has no values, so code that would wait for one raises.
    assert sampler.rescore(*(part.to("meta") for part in best), 3, sampler.repeats([1]).to("meta")).is_meta


def drafters_of(decoder):
    return {kind.name for kind in decoder._engine.drafters._models}


def test_auto_has_mtp_unless_another_trained_drafter_is_given(with_mtp, checkpoint, tmp_path):
    decoder = load((with_mtp,))
    assert drafters_of(decoder) == {"mtp", "lookup", "self"}
    assert "mtp" not in drafters_of(load((checkpoint("qwen3_5"),)))
    random_checkpoint(decoder).save(tmp_path)
    eagle = eagles.save_eagle(tmp_path / "eagle", eagles.text_config(with_mtp))
    for name, folder in {"block": tmp_path, "eagle": eagle}.items():
        assert drafters_of(decoder.with_drafter("auto", folder)) == {name, "lookup", "self"}
        assert set(load((with_mtp, "auto", folder))._models) == {name}


def test_mtp_is_read_for_a_model_that_the_caller_loaded(with_mtp, video):
    stock = tiny.Stock(with_mtp)
    answer = tiny.decoder_of(stock).with_drafter("mtp", draft_size=2).generate(video, "Why?", **SHORT)
    assert (answer.token_ids, answer.stats.drafted_tokens > 0) == (stock.answer(video, "Why?", **SHORT), True)
    stock.model.name_or_path = ""
    assert "mtp" not in drafters_of(tiny.decoder_of(stock, "auto"))
    with pytest.raises(OptionError, match=r"not at hand.*from_pretrained"):
        tiny.decoder_of(stock, "mtp")


def test_mtp_by_name_says_why_a_model_has_none(checkpoint, smol):
    with pytest.raises(OptionError, match="SmolVLM2 models have no MTP layer"):
        load((smol, "mtp"))
    with pytest.raises(OptionError, match=r"has no MTP layer \(tensors named mtp"):
        load((checkpoint("qwen3_5"), "mtp"))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"mtp.fc.weight": None}, "there is no mtp.fc.weight"),
        ({"mtp.layers.0.mlp.experts.3.up_proj.weight": None}, "an expert lacks a matrix"),
        ({"mtp.norm.weight": torch.ones(7)}, r"mtp.norm.weight is \[7\] and not \[48\]"),
        ({"mtp.fc.weight": torch.ones(48, 96, dtype=torch.int8)}, "is quantised"),
        ({"mtp.layers.1.input_layernorm.weight": torch.ones(48)}, "is left over"),
    ],
)
def test_a_damaged_mtp_layer_is_refused_by_name_and_left_out_by_auto(checkpoint, tmp_path, change, problem):
    tensors = eagles.with_separate_experts(eagles.mtp_tensors(checkpoint("qwen3_5_moe"))) | change
    eagles.save_with_mtp(checkpoint("qwen3_5_moe"), tmp_path, {name: x for name, x in tensors.items() if x is not None})
    with pytest.warns(UserWarning, match=f"{problem}; going on without it"):
        decoder = load((tmp_path,))
    with pytest.raises(OptionError, match=problem):
        decoder.with_drafter("mtp")


def test_mtp_loads_with_joined_experts_and_from_fp8(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")
    source = checkpoint("qwen3_5_moe")
    joined = eagles.mtp_tensors(source)
    fp8 = eagles.with_separate_experts(joined)
    for name in [name for name in fp8 if name.endswith("_proj.weight")]:
        scales = torch.tensor([[0.01], [0.02]])[: -(-len(fp8[name]) // 128)]
        spread = scales.repeat_interleave(128, 0)[: len(fp8[name])]
        fp8 |= {name: (fp8[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales.clone()}
    folders = [eagles.save_with_mtp(source, tmp_path / name, tensors) for name, tensors in [("a", joined), ("b", fp8)]]
    quantized.declare(folders[1], {"quant_method": "fp8", "weight_block_size": [128, 128]})
    exact, narrow = (load((folder, "mtp"))._models["mtp"].network.state_dict() for folder in folders)
    assert torch.equal(exact["decoder_layer.mlp.experts.down_proj"], joined["mtp.layers.0.mlp.experts.down_proj"])
    torch.testing.assert_close(narrow, exact, atol=1e-3, rtol=0.07)


def test_an_eagle_for_another_target_is_refused_with_the_sizes_that_differ(checkpoint, smol, tmp_path):
    text = eagles.text_config(smol)
    eagles.save_eagle(tmp_path, text, target_hidden_size=64, eagle_aux_hidden_state_layer_ids=[2, 18, 33])
    sizes = f"hidden_size is 64, not 48; its vocab_size is {text.vocab_size}, not {text.vocab_size - 7}"
    with pytest.raises(ParallelVLMError, match=f"made for some/model: its {sizes}; it reads layer 17"):
        load((checkpoint("smolvlm", padding=1), "auto", tmp_path))
    with pytest.raises(OptionError, match="suits the drafter eagle, not block"):
        load((smol, "block", tmp_path))
    with pytest.raises(OptionError, match="needs an EAGLE-3 checkpoint as draft_model"):
        load((smol, "eagle"))


def test_a_damaged_eagle_is_refused(smol, tmp_path):
    plain, text = tiny.load_plain(smol), eagles.text_config(smol)
    tensors = eagles.eagle_tensors(text)
    for changes, layer, problem in [
        ({}, {"num_hidden_layers": 2}, "it has 2 layers"),
        ({}, {"intermediate_size": 9}, r"gate_proj.weight is \[40, 48\] and not \[9, 48\]"),
        ({}, {"num_attention_heads": "four"}, "cannot be loaded"),
        ({"d2t": tensors["d2t"] + 999}, {}, "d2t leads outside"),
        ({"mask_hidden": torch.ones(3)}, {}, "mask_hidden is left over"),
    ]:
        with pytest.raises(ParallelVLMError, match=problem):
            plain.with_drafter("eagle", eagles.save_eagle(tmp_path, text, tensors | changes, layer=layer))
    eagles.save_eagle(tmp_path, text)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ParallelVLMError, match="cannot read the drafter"):
        plain.with_drafter("eagle", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ParallelVLMError, match=r"has no model\.safetensors"):
        plain.with_drafter("eagle", tmp_path)
    torch.save({"fc.weight": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ParallelVLMError, match="cannot read the drafter"):
        plain.with_drafter("eagle", tmp_path)


def test_an_eagle_may_be_pickled_and_share_the_targets_embedding_and_head(smol, video, tmp_path):
    """As EAGLE's own code writes it, whose config does not say what it is."""
    plain, stock = tiny.load_plain(smol), tiny.load_stock(smol)
    text = eagles.text_config(smol)
    tensors = {name: x for name, x in eagles.eagle_tensors(text).items() if name not in ("d2t", "lm_head.weight")}
    tensors["embed_tokens.weight"] = stock.model.get_input_embeddings().weight.detach().half()
    eagles.save_eagle(tmp_path, text, tensors, "eagle", architectures=["LlamaForCausalLM"], eagle_config=None)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    decoder = plain.with_drafter("eagle", tmp_path)
    assert decoder._models["eagle"].stack.spec.embedding is plain._engine.target.stack.spec.embedding
    assert decoder.generate(video, "Why?", **SHORT).token_ids == stock.answer(video, "Why?", **SHORT)


# What AngelSlim's config for Qwen3-VL-4B says of the network.
ANGELSLIM = {
    "architectures": ["Eagle3LlamaForCausalLM"],
    "model_type": "llama",
    **{"hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151_936, "draft_vocab_size": 32_000},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5_000_000},
    "rope_scaling": {"type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
}


def test_the_published_ways_to_name_layers_and_positions():
    config = EagleConfig.of(ANGELSLIM, 36)
    assert (config.taps, config.mrope_section, config.window) == ([1, 17, 32], [24, 20, 20], None)
    assert config.for_rotary().rope_parameters == {"rope_type": "default", "rope_theta": 5_000_000}
    for named in (
        {"eagle_aux_hidden_state_layer_ids": [3, 9, 20]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 8, 19]}},
        {"aux_hidden_states_layer_ids": [2, 8, 19]},
    ):
        assert EagleConfig.of(ANGELSLIM | named, 36).taps == [2, 8, 19]
    older = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "sliding_window": 32_768}
    config = EagleConfig.of(ANGELSLIM | older | {"partial_rotary_factor": 0.25}, 28)
    assert (config.mrope_section, config.window, config.for_rotary().head_dim) == ([16, 24, 24], None, 32)
