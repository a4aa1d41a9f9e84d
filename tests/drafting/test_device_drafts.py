"""Drafts that the host reads only after the target's pass: the GPU's way of drafting, run on the CPU."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from parallelvlm import VideoSpecDecoder
from parallelvlm.drafting import DeviceDraft, Draft
from parallelvlm.drafting.block.candidates import Noise
from parallelvlm.drafting.block.drafter import BlockDrafter
from parallelvlm.drafting.device import likeliest_paths
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.rates import Plan
from parallelvlm.engine.device_sampling import DeviceSampler
from parallelvlm.engine.sampling import Sampler
from parallelvlm.kernels.plan import MASKS, RowSpan, describe_pass
from parallelvlm.options import GenerationOptions
from parallelvlm.runtime import ops
from parallelvlm.runtime.stack import TextStack

from support.drafters import random_checkpoint
from support.sampling import PENALISED

SAMPLED = {"do_sample": True, "seed": 5, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.mark.parametrize("rules", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("drafter", "schedule"),
    [
        *((name, way) for name in ("self", "small") for way in ("sequential", "overlapped")),
        ("quantized", "sequential"),
        ("auto", "sequential"),
    ],
)
def test_nothing_is_read_before_the_targets_pass(smol, video, tmp_path, monkeypatch, drafter, schedule, rules):
    options = {"max_new_tokens": 30, "min_new_tokens": 30, **rules}
    plain = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")
    wanted = plain.generate(video, "Why? Why?", **options).token_ids
    random_checkpoint(plain).save(tmp_path)
    monkeypatch.setattr(TextStack, "queues", True)
    monkeypatch.setattr("parallelvlm.drafting.trees.TreeRecord.plays", lambda _: True)
    monkeypatch.setattr("parallelvlm.drafting.registry.time_passes", lambda *_: {1: 1.0, 64: 1.0})
    model = {"small": smol, "auto": tmp_path}.get(drafter)
    decoder = plain.with_drafter(drafter, model, keep_ratio=1, draft_size=4, schedule=schedule)

    in_transit, sent, picks = set(), [], []
    send, receive, wait, pick = ops.AsyncHostCopy.__init__, ops.AsyncHostCopy.open, DeviceSampler.read, Sampler.pick

    def sending(host_copy, *tensors):
        send(host_copy, *tensors)
        sent.append(host_copy)
        if threading.current_thread() is threading.main_thread():  # a drafter's own thread waits for itself
            in_transit.add(host_copy)

    monkeypatch.setattr(ops.AsyncHostCopy, "__init__", sending)
    monkeypatch.setattr(
        ops.AsyncHostCopy, "open", lambda it: pytest.fail("a wait") if it in in_transit else receive(it)
    )
    monkeypatch.setattr(DeviceSampler, "read", lambda *arguments: (wait(*arguments), in_transit.clear())[0])
    monkeypatch.setattr(Sampler, "pick", lambda *arguments: picks.append(1) or pick(*arguments))
    answer = decoder.generate(video, "Why? Why?", **options)
    assert (answer.token_ids, len(picks)) == (wanted, 1)  # the host picks the first token alone
    assert len(sent) >= answer.stats.target_passes - 2 > 0
    assert answer.stats.accepted_tokens >= {"auto": 0, "quantized": 5}.get(drafter, 18)  # the others are the target


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_path_through_both_trees_is_kept(smol, video, tmp_path, monkeypatch, ranks):
    """`lookup` has the next token and the block drafter the next three, so the accepted rows are of both."""
    plain, options = VideoSpecDecoder.from_pretrained(smol, "none"), {"max_new_tokens": 21, "min_new_tokens": 21}
    wanted, ahead = plain.generate(video, "Why?", **options).token_ids, []

    def foresee(self, size):
        ahead[:] = wanted[len(self._answer) :][:3]
        return DeviceDraft(torch.tensor(ahead), torch.arange(3), torch.ones(3))

    monkeypatch.setattr(BlockDrafter, "propose", foresee)
    monkeypatch.setattr(LookupDrafter, "propose", lambda *_: Draft(ahead[:1], [0], [0.9]))
    monkeypatch.setattr("parallelvlm.drafting.trees.TreeRecord.plays", lambda _: True)
    monkeypatch.setattr("parallelvlm.drafting.policy.DraftPolicy._plan", lambda *_: Plan(0.1, 1))  # `self` stays out
    monkeypatch.setattr("parallelvlm.drafting.registry.time_passes", lambda *_: {1: 1.0, 64: 1.0})
    monkeypatch.setattr("parallelvlm.drafting.costs.PassCosts.record", lambda *_: None)  # no timing decides a cut
    monkeypatch.setattr(plain._engine.target.ranks, "count", ranks)
    random_checkpoint(plain).save(tmp_path)
    answer = plain.with_drafter("auto", tmp_path, draft_size=4).generate(video, "Why?", **options)
    assert (answer.token_ids, answer.stats.target_passes <= 6) == (wanted, True)
    assert (answer.stats.drafted_tokens > answer.stats.accepted_tokens + 2) == (
        ranks == 1
    )  # read early, they are joined


def test_the_block_drafter_grows_the_same_tree_on_either_side(smol, monkeypatch):
    plain = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")
    monkeypatch.setattr(TextStack, "queues", True)
    model = random_checkpoint(plain).model(plain._engine.target.stack)
    memory = model.remember([], torch.randn(9, 96, generator=torch.Generator().manual_seed(0)))
    for noise in (None, Noise(torch.arange(model.config.block_size - 1)[:, None, None], torch.tensor([2.0]))):
        queued, grown = model.queue(memory, 7, 9, None, noise).read(), model.draft(memory, 7, 9, None, noise)
        assert (queued.tokens, queued.parents) == (grown.tokens, grown.parents)


@pytest.mark.parametrize("rules", [{}, SAMPLED, PENALISED], ids=["greedy", "sampled", "penalised"])
def test_a_guess_is_the_pick_and_reads_nothing(rules):
    sampler = Sampler(GenerationConfig(), GenerationOptions(**rules), range(40), None, 100)
    for seed in range(30):
        logits, answer = torch.randn(100, generator=torch.Generator().manual_seed(seed)), list(range(50, 50 + seed))
        assert sampler.guess(logits, seed, sampler.repeats(answer)).tolist() == [sampler.pick(logits, answer)[0]]
    # A tensor on the meta device has no values, so code that would wait for one raises.
    token = sampler.guess(logits.to("meta"), 3, sampler.repeats([1]).to("meta"))
    tree = likeliest_paths(token.expand(3, 4), torch.empty(3, 4, 4, device="meta"), 9, 2)
    ids, mask = DeviceDraft(*tree).first(5, Draft.chain([1, 2])).rows(7, torch.device("meta"))
    assert (ids.shape, describe_pass([RowSpan(8, 0, mask=mask)]).is_meta) == ((8,), True)


@given(seed=st.integers(0, 999), size=st.integers(1, 63), branches=st.integers(1, 5))
def test_the_tree_is_the_one_that_the_host_would_grow(seed, size, branches):
    odds = torch.randn(4, 5, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).softmax(-1)

    def following(node):
        slot, before = node
        best = odds[slot, before].topk(branches).indices.tolist() if slot < 4 else []
        return [(5 * slot + each, float(odds[slot, before, each]), (slot + 1, each)) for each in best]

    grown = DeviceDraft(*likeliest_paths(torch.arange(20).view(4, 5), odds, size, branches))
    wanted, (ids, mask) = Draft.grow((0, 0), following, size), grown.rows(99, torch.device("cpu"))
    assert (grown.read(), ids.tolist()) == (wanted, [99, *wanted.tokens])
    assert torch.equal(mask, torch.ones_like(mask).tril() if wanted.mask() is None else wanted.mask())


def test_the_longest_chain_gets_the_causal_mask():
    _, mask = DeviceDraft.chain(torch.arange(63)).rows(0, torch.device("cpu"))
    assert torch.equal(describe_pass([RowSpan(64, 5, mask=mask)]), describe_pass([RowSpan(64, 5)]))
    assert describe_pass([RowSpan(64, 5)])[0, MASKS:].tolist() == [*(2**rows - 1 for rows in range(1, 64)), -1]


def test_a_path_goes_on_from_one_tree_into_the_other():
    unread = DeviceDraft(torch.tensor([1, 2, 3, 9]), torch.tensor([0, 1, 2, 0]), torch.tensor([0.9, 0.8, 0.7, 0.1]))
    both = unread.first(3, Draft([1, 2, 5], [0, 1, 1], [0.5, 0.4, 0.1]))
    ids, mask = both.rows(0, torch.device("cpu"))
    assert (ids.tolist(), mask[6].nonzero()[:, 0].tolist()) == ([0, 1, 2, 5, 1, 2, 3], [0, 4, 5, 6])
    assert both.read().likeliest(0) == [1, 2, 6]
    assert [both.read().child(row, token) for row, token in [(0, 1), (1, 2), (2, 3)]] == [1, 2, 6]
