"""The 4-bit copy, the drafter that writes with it, and token recycling."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.drafting import Draft, itself, pruning, quantized, recycling
from parallelvlm.drafting.costs import PassCosts
from parallelvlm.drafting.itself import SelfDrafter
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.engine import core
from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix, library
from parallelvlm.kernels.cpu.int8 import Int8Backend, RoundedMatrix
from parallelvlm.kernels.cpu.int8.library import builds
from parallelvlm.runtime import int4
from parallelvlm.runtime.int4 import Int4Copy
from parallelvlm.runtime.stack import TextStack

from support import tiny
from support.drafters import random_checkpoint

LONG = {"max_new_tokens": 60, "min_new_tokens": 60}
BUILDS = [(width, build) for width in library.instruction_sets() for build in builds(width)]
ROUNDING = 0.1  # of a product's size: 4 bits move it by about 0.075


def with_free_rows(decoder, monkeypatch):
    """A pass takes a second at any size, so drafting always pays."""
    decoder._engine.drafters.costs = PassCosts({1: 1.0, 64: 1.0})
    monkeypatch.setattr(PassCosts, "record", lambda *_: None)


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(("width", "build"), BUILDS)
@settings(max_examples=12)
@given(
    st.integers(1, 9),
    st.integers(20, 130),
    st.integers(40, 90),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1e-3, 1.0]),
)
def test_the_kernel_is_off_by_rounding_alone(width, build, rows, inputs, outputs, dtype, size):
    torch.manual_seed(0)
    backend, x = Int8Backend(CpuBackend(width), build), torch.randn(rows, inputs)
    weight, bias = (torch.randn(outputs, inputs) * size).to(dtype), torch.randn(outputs)
    matrix = RoundedMatrix(backend, PackedMatrix(backend.exact, [weight], [bias]), 4)
    assert error(matrix(torch.eye(inputs)) - bias, weight.float().T) < ROUNDING
    assert error(matrix(x) - bias, x @ (matrix(torch.eye(inputs)) - bias)) < 0.02  # the inputs' own 8 bits
    assert torch.equal(matrix(x)[-1:], matrix(x[-1:]))


@pytest.mark.parametrize(("width", "build"), BUILDS)
def test_the_largest_sums_and_rows_of_zeros(width, build):
    backend, weight = Int8Backend(CpuBackend(width), build), torch.tensor([[1.0], [0.0], [-1.0]]).expand(-1, 64)
    got = RoundedMatrix(backend, PackedMatrix(backend.exact, [weight], [None]), 4)(
        torch.tensor([[2.0] * 64, [0.0] * 64])
    )
    torch.testing.assert_close(got, torch.tensor([[128.0, 0, -128], [0, 0, 0]]), atol=1e-5, rtol=0.07)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_pytorchs_product_is_off_by_rounding_alone(dtype, monkeypatch):
    monkeypatch.setattr(int4, "ROUNDED_ROWS", 32)
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(200, 70).to(dtype), torch.randn(1, 3, 200).to(dtype)
    with torch.no_grad():
        assert error(int4.Int4Linear(linear)(x).float(), linear(x).float()) < ROUNDING


@pytest.mark.families(*tiny.FAMILIES)
@pytest.mark.parametrize("kernels", ["auto", "pytorch"])
def test_the_copy_is_close_to_the_target_and_leaves_it_as_it_was(stock, kernels, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", kernels)
    target = VideoSpecDecoder(stock.model, stock.processor, "none")._engine.target

    def outputs(stack, given=None):
        """Each layer's, and the logits. Random layers amplify an error, so each may take the one `given` before it."""
        seen = []

        def tap(index, hidden):
            seen.append(hidden.clone())
            hidden.copy_(given[index] if given else hidden)

        logits = stack.step(range(20, 32), [stack.new_state().begin(12)], tap)
        return [*seen, logits]

    wanted = outputs(target.stack)
    target.int4.advance()
    assert all(0.001 < error(*pair) < 0.5 for pair in zip(outputs(target.int4.stack, wanted), wanted, strict=True))
    assert torch.equal(outputs(target.stack)[-1], wanted[-1])


@pytest.mark.parametrize("pruning_pays", [-1, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"schedule": "sequential"}),
        ("smolvlm", {"draft_size": 63, "schedule": "overlapped"}),
        ("smolvlm", {"draft_size": 2}),
        ("qwen3_5", {"schedule": "sequential"}),
        ("qwen3", {"draft_size": 3, "schedule": "overlapped"}),
    ],
    ids=str,
)
def test_it_gives_the_plain_tokens(checkpoint, video, monkeypatch, name, options, pruning_pays):
    monkeypatch.setattr(quantized, "PRUNING_PAYS", pruning_pays)
    monkeypatch.setattr(
        itself, "pruned_labels", lambda layout, _: torch.zeros(layout.end, dtype=torch.bool)
    )  # or it is never right
    decoder, length = tiny.load_plain(checkpoint(name)), {"max_new_tokens": 24, "min_new_tokens": 24}
    drafting = decoder.with_drafter("quantized", keep_ratio=0.5, **options)
    with_free_rows(drafting, monkeypatch)
    for sampling in ({"do_sample": False}, {"do_sample": True, "seed": 3}):
        answer, wanted = (each.generate(video, "Why?", **sampling, **length) for each in (drafting, decoder))
        assert answer.token_ids == wanted.token_ids
        assert answer.stats.accepted_tokens > 0
        assert (answer.stats.kept_visual_tokens < answer.stats.visual_tokens) == (pruning_pays < 0)


def test_with_the_targets_own_weights_its_first_choice_is_always_right(smol, video, monkeypatch):
    """So its guesses for itself, its positions and its scratch rows are all in order."""
    decoder, verdicts, conclude = VideoSpecDecoder.from_pretrained(smol, "quantized", device="cpu"), [], core.conclude
    decoder._engine.target.int4.stack = decoder._engine.target.stack
    monkeypatch.setattr(quantized, "PRUNING_PAYS", 1)
    monkeypatch.setattr(quantized, "LEAST_GUESS", 0)

    def recorded(stack, request, verified):
        draft = request.draft
        verdicts.append((draft, conclude(stack, request, verified)))
        return verdicts[-1][1]

    monkeypatch.setattr(core, "conclude", recorded)
    for _ in range(2):  # the second time, recycling has many right guesses
        decoder.generate(video, "Why?", **LONG)
    assert all(verdict.rows[1:] == draft.likeliest(0) for draft, verdict in verdicts)
    assert max(len(verdict.tokens) for _, verdict in verdicts) > 1


@pytest.mark.parametrize("queues", [False, True])
def test_a_runner_up_makes_good_a_miss(smol, video, monkeypatch, queues):
    monkeypatch.setattr(TextStack, "queues", queues)  # as on a GPU
    decoder, rescues, conclude = VideoSpecDecoder.from_pretrained(smol, "quantized", device="cpu"), [], core.conclude
    with_free_rows(decoder, monkeypatch)

    def recorded(stack, request, verified):
        draft, verdict = request.draft.read(), conclude(stack, request, verified)
        rescues.append(not set(verdict.rows[1:]) <= set(draft.likeliest(0)))
        return verdict

    monkeypatch.setattr(core, "conclude", recorded)
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 200, "min_new_tokens": 200}
    answer = decoder.generate(video, "Why?", **options)
    assert any(rescues)
    assert answer.token_ids == decoder.with_drafter("none").generate(video, "Why?", **options).token_ids


@pytest.fixture
def auto(smol, monkeypatch):
    decoder = VideoSpecDecoder.from_pretrained(smol, device="cpu")
    assert decoder._engine.target.int4.is_packed
    with_free_rows(decoder, monkeypatch)
    monkeypatch.delitem(decoder._engine.drafters._chains, SelfDrafter)
    return decoder


def test_auto_makes_the_copy_only_once_an_answer_has_grown_long(auto, video):
    copy = auto._engine.target.int4
    auto.generate(video, "Why?", max_new_tokens=quantized.PATIENCE)
    assert not (copy.stack or copy._making)
    answer = auto.generate(video, "Why?", **LONG)
    made = next(span for span in answer.timeline if span.name == "quantize")
    assert (answer.stats.drafter, made.start > answer.stats.first_token_seconds) == ("quantized", True)


def test_auto_goes_without_it_beside_a_block_drafter_or_when_memory_is_short(auto, video, tmp_path, monkeypatch):
    random_checkpoint(auto).save(tmp_path)
    auto.with_drafter("auto", tmp_path).generate(video, "Why?", **LONG)
    monkeypatch.setattr("parallelvlm.runtime.int4.free_bytes", lambda _: auto.weight_bytes // 2)
    auto.generate(video, "Why?", **LONG)
    assert not auto._engine.target.int4.stack


@pytest.mark.parametrize("pinned", [False, True])
def test_the_copy_makes_way_for_a_prompt_and_comes_back(auto, video, monkeypatch, pinned):
    target, plain = auto._engine.target, auto.with_drafter("none")
    copy, wanted = target.int4, plain.generate(video, "Why?", **LONG).token_ids
    if pinned:
        auto.with_drafter("quantized")
    room = copy.size * target.stack.nbytes + 1.1 * LONG["max_new_tokens"] * target.stack.row_bytes
    monkeypatch.setattr("parallelvlm.runtime.int4.free_bytes", lambda _: 2 * (room - copy.spare_bytes))
    assert auto.generate(video, "Why?", **LONG).token_ids == wanted
    held = []
    assert copy.stack
    made = weakref.ref(copy.stack)
    plain.generate(video, "Who? " * 60, max_new_tokens=1, on_progress=lambda _: held.append(made() is not None))
    assert set(held) == {pinned}
    assert (auto.with_drafter("auto").generate(video, "Why?", **LONG).token_ids, bool(copy.stack)) == (wanted, True)


def test_a_7b_models_copy_fits_a_24_gb_card_beside_a_long_prompt_but_not_the_longest(monkeypatch):
    weights, row = 14.1e9, 57_344  # of Qwen2.5-VL 7B's language model
    copy = Int4Copy(SimpleNamespace(device=torch.device("cuda"), nbytes=weights, weight_bits=16))
    monkeypatch.setattr("parallelvlm.runtime.int4.free_bytes", lambda _: 24 * 2**30 - 16.6e9 - 1e9 - 20_000 * row)
    assert copy.fits
    copy.reserve(copy, 43_056 * row)
    assert not copy.fits


@pytest.mark.parametrize(
    ("drafter", "frames", "scored"),
    [("quantized", 1, False), ("self", 1, True), ("auto", 1, False), ("auto", 32, True)],
)
def test_visual_tokens_are_scored_only_for_a_drafter_that_may_prune(smol, drafter, frames, scored, monkeypatch):
    calls, score = [], pruning.uv_scores
    monkeypatch.setattr(pruning, "uv_scores", lambda *given: calls.append(1) or score(*given))
    tiny.load_plain(smol).with_drafter(drafter, selector="uv").generate(
        tiny.decoded_video(count=frames), "Why?", max_new_tokens=2
    )
    assert bool(calls) == scored


def test_the_text_between_frames_is_pruned_if_it_outnumbers_the_kept_rows(smol, llava, video):
    decoder = tiny.load_plain(smol)
    layout = decoder._engine.target.layout(video, "Why?", None)
    labels, first = itself.pruned_labels(layout, 0.1), int(layout.placeholders[0])
    assert (int(labels.sum()), bool(labels[:first].any())) == (layout.end - first - layout.visual_tokens, False)
    assert not itself.pruned_labels(layout, 1).any()
    assert not itself.pruned_labels(tiny.load_plain(llava)._engine.target.layout(video, "Why?", None), 0.1).any()
    answers = [each.generate(video, "Why?", **LONG).token_ids for each in (decoder, decoder.with_drafter("self"))]
    assert answers[0] == answers[1]


def test_an_answer_survives_a_copy_that_cannot_be_made(auto, video, monkeypatch):
    def no_memory(*_):
        raise MemoryError("no room")

    wanted = auto.with_drafter("none").generate(video, "Why?", **LONG).token_ids
    monkeypatch.setattr("parallelvlm.runtime.backends.cpu.RoundedMatrix", no_memory)
    with pytest.warns(RuntimeWarning, match="4-bit drafter could not be made") as caught:
        assert auto.generate(video, "Why?", **LONG).token_ids == wanted
    assert len(caught) == 1


def test_a_hooked_model_is_refused_by_name_and_auto_goes_without(smol, video):
    stock = tiny.load_stock(smol)
    model = type(stock.model).from_pretrained(smol)
    model.get_decoder().layers[1].mlp.up_proj.register_forward_hook(lambda _, __, out: out * 2)
    decoder = VideoSpecDecoder(model, stock.processor)
    assert decoder.generate(video, "Why?", **LONG).stats.drafter != "quantized"
    with pytest.raises(ParallelVLMError, match=r"quantized cannot serve this model: .*hooked"):
        decoder.with_drafter("quantized")


def test_recycling_proposes_what_the_model_put_after_a_token():
    lookup, logits = LookupDrafter(()), torch.zeros(2, 50)
    logits[0, 7], logits[0, 8], logits[1, 9] = 9, 8.5, 9
    lookup.commit([1, 2, 3])
    assert not lookup.propose(3)
    lookup.scored([3, 7], logits)
    tree = lookup.propose(3)
    assert (tree.tokens, tree.parents) == ([7, 8, 9], [0, 0, 1])
    assert (lookup.propose_after([7], 1).tokens, lookup.propose(3)) == ([9], tree)
    assert tree.after([5]) == Draft([5, 7, 8, 9], [0, 1, 1, 2])


def test_recycling_keeps_the_most_recent_tokens(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_TOKENS", 10)
    table = recycling.SuccessorTable()
    for token in [*range(11), 0, 11]:
        table.learn([token], *recycling.likeliest(torch.randn(1, 20)))
    assert [token for token in range(12) if not table.after(token)] == [1, 2]


@pytest.mark.parametrize("megabytes", [0, 64])
def test_recycling_lasts_across_answers_unless_nothing_is_to_be_kept(smol, video, megabytes):
    decoder = VideoSpecDecoder.from_pretrained(smol, "lookup", draft_size=4, prefill_cache_mb=megabytes)
    first, second = (decoder.generate(video, "Why?", **LONG) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert (second.stats.target_passes < first.stats.target_passes) == bool(megabytes)
