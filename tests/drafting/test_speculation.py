"""The loop under any draft, schedule and thread timing."""

import random
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelvlm import Cancelled, VideoSpecDecoder
from parallelvlm.drafting import Draft
from parallelvlm.drafting.itself import SelfDrafter
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.small import SmallDrafter
from parallelvlm.engine import core
from parallelvlm.options import SELECTORS

LONG = {"max_new_tokens": 24, "min_new_tokens": 24}
WRITERS = {"small": SmallDrafter, "self": SelfDrafter}


@pytest.fixture(scope="module")
def with_small(decoder, stock):
    return decoder.with_drafter("small", stock.folder)


@pytest.fixture(scope="module")
def plain(decoder, video):
    return {
        sample: decoder.generate(video, "Why?", do_sample=sample, seed=3, **LONG).token_ids for sample in (False, True)
    }


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), sample=st.booleans(), size=st.integers(1, 20))
def test_any_tree_gives_the_plain_tokens(decoder, video, plain, seed, sample, size):
    chance, wanted, branched = random.Random(seed), plain[sample], []

    def propose(self, size):
        done = len(self._text) - self.prompt_length

        def branches(depth):
            tokens = {chance.randrange(300), *wanted[done + depth : done + depth + (chance.random() < 0.8)]}
            return [(token, chance.uniform(0.3, 0.5), depth + 1) for token in tokens]

        draft = Draft.grow(0, branches, size)
        branched.append(draft.mask() is not None)
        return draft

    def start(self):
        self.prompt_length = len(self._text)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LookupDrafter, "start", start)
        patch.setattr(LookupDrafter, "propose", propose)
        answer = decoder.with_drafter("lookup", draft_size=size).generate(
            video, "Why?", do_sample=sample, seed=3, **LONG
        )
    assert answer.token_ids == wanted
    assert size < 4 or (any(branched) and answer.stats.accepted_tokens)


@pytest.mark.families("smolvlm", "qwen3_5")
@settings(max_examples=15)
@given(
    drafter=st.sampled_from(["small", "self", "auto"]),
    schedule=st.sampled_from(["sequential", "overlapped", "auto"]),
    selector=st.sampled_from(SELECTORS),
    keep_ratio=st.sampled_from([0, 0.1, 0.6, 1]),
    size=st.none() | st.integers(1, 9),
    sample=st.booleans(),
    right=st.lists(st.booleans(), min_size=24, max_size=24) | st.just([True] * 24) | st.none(),
    delays=st.tuples(st.sampled_from([0, 0.002]), st.sampled_from([0, 0.004])),
)
def test_any_schedule_gives_the_plain_tokens(
    with_small, video, plain, drafter, schedule, selector, keep_ratio, size, sample, right, delays
):
    """`right` scripts where the drafter agrees with the target. None leaves that to the model."""
    wanted, chance = plain[sample], random.Random(0)

    def scripted(write):
        def tokens(self, answer, committed):
            for index, token in enumerate(write(self, list(answer), committed), len(answer)):
                time.sleep(delays[0] * chance.random())
                yield token if right is None else wanted[index] ^ (not right[index])

        return tokens

    drafting = with_small.with_drafter(
        drafter, keep_ratio=keep_ratio, selector=selector, draft_size=size, schedule=schedule
    )
    stack = drafting._engine.target.stack
    with pytest.MonkeyPatch.context() as patch:
        for writer in WRITERS.values():
            patch.setattr(writer, "write", scripted(writer.write))
        patch.setattr(
            stack, "logits", lambda rows, logits=stack.logits: time.sleep(delays[1] * chance.random()) or logits(rows)
        )
        answer = drafting.generate(video, "Why?", do_sample=sample, seed=3, **LONG)
    assert answer.token_ids == wanted
    assert answer.stats.new_tokens == 1 + answer.stats.target_passes + answer.stats.accepted_tokens
    if right is not None and drafter != "auto":
        assert all(right[index] for index, drafted in enumerate(answer.drafted) if drafted)
        assert not all(right) or answer.stats.accepted_tokens == answer.stats.drafted_tokens


@pytest.mark.families("smolvlm")
def test_the_drafters_prefill_begins_before_the_targets_ends(with_small, video, monkeypatch):
    began, prepare, seen = threading.Event(), SmallDrafter._prefill, []
    monkeypatch.setattr(SmallDrafter, "_prefill", lambda *arguments: began.set() or prepare(*arguments))

    def hold_the_last_layer_back(progress):
        if progress.stage == "prefill" and progress.done == progress.total - 1:
            seen.append(began.wait(30))

    with_small.generate(video, "Why?", on_progress=hold_the_last_layer_back, **LONG)
    assert seen == [True]


@pytest.mark.families("smolvlm")
def test_the_first_token_does_not_wait_for_the_drafter(with_small, video, plain, monkeypatch):
    first_token, prepare, waited = threading.Event(), SmallDrafter._prefill, []
    monkeypatch.setattr(
        SmallDrafter, "_prefill", lambda *arguments: waited.append(first_token.wait(30)) or prepare(*arguments)
    )
    answer = with_small.generate(
        video, "Why?", on_progress=lambda now: (now.stage == "decode" and first_token.set()) or None, **LONG
    )
    assert (waited, answer.token_ids) == ([True], plain[False])


@pytest.mark.families("smolvlm")
def test_the_next_frames_are_read_while_these_are_encoded(decoder, clip, monkeypatch):
    target, reads, seen = decoder._engine.target, threading.Semaphore(0), []
    preprocess, tower = target.family.preprocess, type(target.tower).__call__
    monkeypatch.setattr(target.family, "preprocess", lambda *arguments: reads.release() or preprocess(*arguments))

    def encode(*arguments):
        seen.append(bool(seen) or (reads.acquire(timeout=30) and reads.acquire(timeout=30)))
        return tower(*arguments)

    monkeypatch.setattr(type(target.tower), "__call__", encode)
    decoder.generate(clip, "Why?", max_new_tokens=1)
    assert len(seen) > 1
    assert seen[0]


@pytest.mark.families("smolvlm")
@pytest.mark.parametrize("drafter", WRITERS)
def test_drafting_and_verifying_run_at_once(with_small, video, plain, drafter, monkeypatch):
    """The drafter and the target each wait for the other to be at work, which in turn they never are."""
    drafting = with_small.with_drafter(drafter, schedule="overlapped", draft_size=3)
    meeting, met, write = threading.Barrier(2, timeout=30), [], WRITERS[drafter].write

    def meet(side):
        if side not in met:
            met.append(side)
            meeting.wait()

    def tokens(self, answer, committed):
        if committed:
            meet("drafter")
        yield from write(self, answer, committed)

    monkeypatch.setattr(WRITERS[drafter], "write", tokens)
    monkeypatch.setattr(core, "verify", lambda *arguments, verify=core.verify: meet("target") or verify(*arguments))
    answer = drafting.generate(video, "Why?", **LONG)
    assert (answer.token_ids, answer.stats.schedule, len(met)) == (plain[False], "overlapped", 2)


@pytest.mark.parametrize("schedule", ["sequential", "overlapped"])
@pytest.mark.parametrize("side", ["drafter", "target"])
@pytest.mark.parametrize("call", [1, 2, 6])
def test_an_error_on_either_side_ends_both(smol, video, schedule, side, call):
    decoder = VideoSpecDecoder.from_pretrained(smol, "small", smol, 0.8, "cpu", schedule=schedule, draft_size=2)
    stack, calls = (
        (decoder._models["small"] if side == "drafter" else decoder._engine.target).stack,
        iter(range(1, 999)),
    )

    def failing(hidden, logits=stack.logits):
        if next(calls) == call:
            raise RuntimeError("boom")
        return logits(hidden)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "logits", failing)
        with pytest.raises(RuntimeError, match="boom"):
            decoder.generate(video, "Why?", **LONG)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("parallelvlm")]
    wanted = decoder.with_drafter("none").generate(video, "Why?", **LONG)
    assert decoder.generate(video, "Why?", **LONG).token_ids == wanted.token_ids


@pytest.mark.parametrize("drafter", WRITERS)
@pytest.mark.parametrize(("stage", "done"), [("vision", 2), ("prefill", 1), ("prefill", 4), ("decode", 5)])
def test_progress_can_cancel(smol, clip, drafter, stage, done):
    small = smol if drafter == "small" else None
    decoder = VideoSpecDecoder.from_pretrained(smol, drafter, small, device="cpu", schedule="overlapped")
    with pytest.raises(Cancelled, match=stage):
        decoder.generate(clip, "Why?", on_progress=lambda now: not (now.stage == stage and now.done >= done), **LONG)
    wanted = decoder.with_drafter("none").generate(clip, "Why?", **LONG)
    assert decoder.generate(clip, "Why?", **LONG).token_ids == wanted.token_ids


@pytest.mark.families("smolvlm")
def test_closing_a_stream_cancels_it(with_small, video, plain):
    drafting = with_small.with_drafter("small", schedule="overlapped")
    with drafting.stream(video, "Why?", **LONG) as stream:
        text = next(stream) + next(stream)
    answer = stream.answer
    assert (answer.finish_reason, answer.text, list(stream)) == ("cancelled", text, [])
    assert answer.token_ids == plain[False][: len(answer.token_ids)]
    assert torch.is_grad_enabled()
    assert drafting.generate(video, "Why?", **LONG).token_ids == plain[False]


@pytest.mark.families("smolvlm")
def test_self_has_no_cache_or_prefill_of_its_own(decoder, video, monkeypatch):
    drafting = decoder.with_drafter("self", keep_ratio=0.25, draft_size=3)
    stack, passes = drafting._engine.target.stack, []

    def layer(hidden, rows, index, layer=stack.layers[0]):
        (segment,) = rows.segments
        buffers = segment.prefix if segment.span.shared else segment.own
        passes.append((segment.span.rows, max(each.data_ptr() for each in buffers), segment.span.slots))
        return layer(hidden, rows, index)

    vars(layer).update(vars(stack.layers[0]), attention=stack.layers[0].attention, nbytes=0, step_bytes=0)
    monkeypatch.setattr(stack, "layers", [layer, *stack.layers[1:]])
    stats = drafting.generate(video, "Why?", **LONG).stats
    assert len({address for _, address, _ in passes}) == 1
    assert [rows for rows, _, _ in passes if rows > 8] == [stats.prompt_tokens]
    layout = drafting._engine.target.layout(video, "Why?", None)
    video_rows = layout.end - int(layout.placeholders[0])  # with the text between its frames, which is pruned too
    assert len(passes[1][2]) == stats.prompt_tokens - video_rows + stats.kept_visual_tokens + 1


def lookup(text, placeholders=()):
    drafter = LookupDrafter(placeholders)
    drafter.commit(text)
    return drafter


def test_lookup_prefers_the_longest_match():
    draft = lookup([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]).propose(15)
    assert (draft.tokens[:2], draft.parents[:2]) == ([4, 5], [0, 1])
    assert draft.child(0, 7)
    assert list(draft.chances) == sorted(draft.chances, reverse=True)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40))
def test_lookup_proposes_only_runs_of_text(text):
    draft, paths = lookup(text, [0]).propose(12), [text[-1:]]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append([*paths[parent], token])
        assert 0 not in paths[-1]
        assert bytes(paths[-1]) in bytes(text)
