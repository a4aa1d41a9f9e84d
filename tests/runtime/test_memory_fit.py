"""The predicted peak of a request's memory, against the tensors that it really allocates."""

import pytest
import torch
from torch.nn.functional import normalize

from parallelvlm import Video, VideoSpecDecoder
from parallelvlm.drafting.pruning import frame_likeness
from parallelvlm.runtime import ops, stack
from parallelvlm.runtime.memory import Need, peak_bytes
from parallelvlm.runtime.prompt import TEXT, Prompt

from support import tiny
from support.allocations import Allocations
from support.drafters import random_checkpoint

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """wide(family) has a real model's proportions: a row's states are far larger than its pixels or its ids."""

    def make(family):
        processor, config = tiny.make_parts(family, tiny.make_tokenizer(family, tiny.CORPUS), 8, 4, 4)
        config.text_config.hidden_size = config.vision_config.out_hidden_size = 384
        if family == "qwen2_5":
            config.text_config.rope_parameters["mrope_section"] = [8, 4, 4]
        processor.video_processor.size["longest_edge"] *= 30
        return tiny.save_checkpoint(family, tmp_path_factory.mktemp(family), parts=(processor, config))

    return {family: make(family) for family in ("qwen2_5", "qwen3")}.get


def needs_of(decoder):
    engine = decoder._engine
    return [*engine.target.stack.prefill_needs(), *engine.needs()]


@pytest.mark.parametrize(
    ("family", "dtype", "drafter", "selector"),
    [
        ("qwen2_5", "float32", "none", "uv"),
        ("qwen2_5", "bfloat16", "self", "uv"),
        ("qwen2_5", "float32", "self", "attention"),
        ("qwen2_5", "float32", "block", "uv"),
        ("qwen3", "bfloat16", "self", "uv"),
    ],
)
def test_the_predicted_peak_is_a_close_bound(wide, tmp_path, monkeypatch, family, dtype, drafter, selector):
    monkeypatch.setitem(stack.CHUNK_ROWS, "cpu", 64)
    monkeypatch.setattr(ops, "MASKED_ROWS", 16)
    plain = VideoSpecDecoder.from_pretrained(wide(family), "none", device="cpu", dtype=dtype)
    if drafter == "block":
        random_checkpoint(plain).save(tmp_path)
    decoder = plain.with_drafter(drafter, tmp_path if drafter == "block" else None, selector=selector)
    chat = decoder.chat(Video(tiny.pictures(0, 12, size=(192, 160))))
    with Allocations() as measured:
        rows = chat.ask("Why?", max_new_tokens=2).stats.prompt_tokens
    assert rows > 10 * 64
    assert measured.peak <= peak_bytes(needs_of(decoder), CPU, rows) <= 1.2 * measured.peak


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 8}), ("qwen3_5", {"linear_value_head_dim": 64})],
)
def test_the_predicted_peak_counts_what_experts_and_recurrent_layers_hold(name, sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")  # the kernels' memory is not in tensors
    monkeypatch.setattr(ops, "MASKED_ROWS", 16)
    processor, config = tiny.make_parts(name, tiny.make_tokenizer(name, tiny.CORPUS), 8, 3, 1)
    config.text_config.update(sizes)
    text = tiny.load_plain(tiny.save_checkpoint(name, tmp_path, parts=(processor, config)))._engine.target.stack
    with Allocations() as measured:
        text.extend([5] * 512, text.new_state())
    assert measured.peak <= peak_bytes(text.prefill_needs(), CPU, 512) <= 1.5 * measured.peak


def test_frames_are_compared_without_a_copy_of_the_video():
    frames = torch.cat([torch.tensor([TEXT] * 3), torch.arange(20).repeat_interleave(70), torch.tensor([TEXT])])
    embeddings = torch.randn(len(frames), 256, generator=torch.Generator().manual_seed(0)).add(2).half()
    with Allocations() as measured:
        likeness = frame_likeness(Prompt(frames, embeddings, frames, frames), chunk_rows=64)
    patches = embeddings[frames != TEXT].float()
    whole = normalize(patches - patches.mean(0), dim=-1).view(20, -1)
    torch.testing.assert_close(likeness, whole @ whole.T / 70)
    assert measured.peak < embeddings.nbytes / 2


def test_the_longest_prompt_is_the_last_that_fits_every_device(llava, monkeypatch):
    text, card = VideoSpecDecoder.from_pretrained(llava, "none", device="cpu")._engine.target.stack, "cuda:1"
    free = {CPU: peak_bytes(text.prefill_needs(), CPU, 5000), card: 1000}
    monkeypatch.setattr(stack, "free_bytes", free.get)
    assert text.rows_in_free_memory() == 5000
    assert text.rows_in_free_memory([Need(CPU, fixed=1)]) == 4999
    assert text.rows_in_free_memory([Need(card, per_row=10, fixed=300)]) == 70
    assert text.rows_in_free_memory([Need(card, fixed=1001)]) == 0


def test_the_4_bit_copy_counts_as_free_unless_it_was_asked_for(wide):
    decoder = VideoSpecDecoder.from_pretrained(wide("qwen2_5"), device="cpu")
    target = decoder._engine.target
    assert peak_bytes(needs_of(decoder), CPU, rows=0) == 0
    target.int4.advance()
    assert peak_bytes(needs_of(decoder), CPU, rows=0) == -target.int4.stack.nbytes
    assert 1 <= target.int4.size * target.stack.nbytes / target.int4.stack.nbytes <= 1.2
    decoder.with_drafter("quantized")
    assert peak_bytes(needs_of(decoder), CPU, rows=0) == 0


def test_a_small_drafters_cache_is_counted_by_the_share_that_it_keeps(llava):
    plain = VideoSpecDecoder.from_pretrained(llava, "none", device="cpu")
    small = plain.with_drafter("small", llava, keep_ratio=0.5, selector="even")
    text, rows = small._models["small"].stack, 100_000
    added = peak_bytes(needs_of(small), CPU, rows) - peak_bytes(needs_of(plain), CPU, rows)
    assert rows // 2 * text.row_bytes < added < peak_bytes(text.prefill_needs(), CPU, rows)


def test_the_engine_leaves_room_for_what_its_drafters_need(wide, monkeypatch):
    decoder = VideoSpecDecoder.from_pretrained(wide("qwen3"), device="cpu")
    free = peak_bytes(needs_of(decoder), CPU, 500)
    monkeypatch.setattr(stack, "free_bytes", lambda _: free)
    assert decoder.with_drafter("auto")._engine.longest_prompt(10**6) == 500
