"""Each video and image of a prompt is a medium of its own, which is encoded once."""

import numpy as np
import pytest
import torch

from parallelvlm import VideoSpecDecoder
from parallelvlm.engine.prefill import TURN_OPENING_ROWS
from parallelvlm.models.expansion import PromptImage
from parallelvlm.runtime.stack import run_to_end
from parallelvlm.system.timer import Timer
from parallelvlm.vision.tower import Tower

from support import tiny
from support.drafters import random_checkpoint

LONG = {"max_new_tokens": 8, "min_new_tokens": 8}
PICTURES = [tiny.pictures(seed, 1, size)[0] for seed, size in enumerate([(112, 80), (48, 96), (64, 64)])]
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A ball"}]}


def showing(*pictures):
    images = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}


def stock_answer(stock, messages, pictures):
    text = stock.processor.apply_chat_template(messages, add_generation_prompt=True)
    return stock.generate(stock.processor(text=[text], images=[pictures], return_tensors="pt"), **LONG)


@pytest.fixture
def encoded_rows(monkeypatch):
    """The number of rows in each call of a tower."""
    calls, encode = [], Tower.__call__
    monkeypatch.setattr(
        Tower, "__call__", lambda tower, ids, *rest: calls.append(len(ids)) or encode(tower, ids, *rest)
    )
    return calls


@pytest.mark.families(*tiny.DENSE)
def test_a_turn_that_adds_a_picture_encodes_only_that(stock, encoded_rows):
    decoder, messages = VideoSpecDecoder.from_pretrained(stock.folder, "none", device="cpu"), []
    family, earlier = decoder._engine.target.family, 0
    for turn, picture in enumerate(PICTURES):
        messages += [showing(picture)]
        encoded_rows.clear()
        answer = decoder.generate(messages=messages, **LONG)
        assert answer.token_ids == stock_answer(stock, messages, PICTURES[: turn + 1])
        if turn == 1 and family.tiles_only_lone_images:  # the first picture has other tokens now
            earlier = 0
        assert sum(encoded_rows) == answer.stats.visual_tokens - earlier
        messages, earlier = [*messages, ANSWER], answer.stats.visual_tokens


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def talker(request, checkpoint, tmp_path_factory):
    """A model with attention alone or with recurrent layers: stock, a decoder, and the draft models by drafter."""
    stock, block = tiny.load_stock(checkpoint(request.param)), tmp_path_factory.mktemp("block")
    decoder = VideoSpecDecoder.from_pretrained(stock.folder, "none", device="cpu")
    random_checkpoint(decoder).save(block)
    return stock, decoder, {"small": stock.folder, "block": block, "auto": block}


def turns():
    """The messages of a conversation in which each question brings a picture."""
    for count in range(len(PICTURES)):
        earlier = [message for picture in PICTURES[:count] for message in (showing(picture), ANSWER)]
        yield [*earlier, showing(PICTURES[count])]


@pytest.mark.parametrize("drafter", ["none", "auto", "lookup", "self", "quantized", "small", "block"])
def test_a_turn_that_adds_a_picture_reuses_the_rows_before_it(talker, drafter):
    stock, plain, models = talker
    decoder = plain.with_drafter(drafter, models.get(drafter), keep_ratio=1)
    # A recurrent state goes on from its checkpoint, which is a little before the end of the last prompt.
    lost, earlier = TURN_OPENING_ROWS * bool(decoder._engine.target.stack.recurrent_bytes), 0
    for count, messages in enumerate(turns(), 1):
        answer = decoder.generate(messages=messages, **LONG)
        stats = answer.stats
        assert answer.token_ids == stock_answer(stock, messages, PICTURES[:count])
        assert stats.reused_tokens >= earlier - lost
        assert stats.encoded_frames == 1
        assert drafter not in ("self", "small") or stats.accepted_tokens == stats.drafted_tokens > 0
        assert drafter not in ("quantized", "block") or stats.drafted_tokens
        earlier = stats.prompt_tokens


def test_in_8_bits_too_reuse_changes_no_token(checkpoint):
    decoder = VideoSpecDecoder.from_pretrained(checkpoint("qwen3"), "none", device="cpu", precision="fast")
    assert decoder.precision == "fast"
    for turn, messages in enumerate(turns()):
        warm, cold = (each.generate(messages=messages, **LONG) for each in (decoder, decoder.with_drafter("none")))
        assert (warm.token_ids, warm.gaps) == (cold.token_ids, pytest.approx(cold.gaps, abs=1e-4))
        assert (warm.stats.reused_tokens > 0, cold.stats.reused_tokens) == (turn > 0, 0)


@pytest.mark.families(*tiny.DENSE)
def test_pictures_are_reused_in_another_order_but_not_under_another_limit(stock):
    decoder = VideoSpecDecoder.from_pretrained(stock.folder, "none", device="cpu")
    decoder.generate(messages=[showing(*PICTURES)], **LONG)
    messages = [showing(*PICTURES[::-1])]
    answer = decoder.generate(messages=messages, **LONG)
    assert (answer.token_ids, answer.stats.encoded_frames) == (stock_answer(stock, messages, PICTURES[::-1]), 0)
    limited, fresh = (
        each.generate(messages=messages, max_pixels=1100, **LONG) for each in (decoder, decoder.with_drafter("none"))
    )
    assert (limited.token_ids, limited.stats.encoded_frames) == (fresh.token_ids, fresh.stats.encoded_frames)


@pytest.mark.families(*tiny.DENSE)
def test_a_picture_that_a_prompt_repeats_is_encoded_once_even_with_no_cache(decoder, stock, encoded_rows):
    pictures = [PICTURES[0]] * 3
    answer = decoder.generate(messages=[showing(*pictures)], **LONG)
    assert answer.token_ids == stock_answer(stock, [showing(*pictures)], pictures)
    assert 3 * sum(encoded_rows) == answer.stats.visual_tokens


@pytest.mark.families(*tiny.DENSE)
def test_the_rows_after_any_medium_can_be_encoded_alone(decoder, encoded_rows):
    video, target = tiny.decoded_video(count=2), decoder._engine.target
    parts = [{"type": kind} for kind in ("image", "video", "image")]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    images = [PromptImage(np.asarray(picture)) for picture in PICTURES[:2]]
    _, layout = target.lay_out(messages, [target.frame_source(video)], images)
    assert [bool(medium.frame_times) for medium in layout.media] == [False, True, False]
    assert layout.frame_times == list(video.timestamps)
    ends = [medium.end for medium in layout.media]
    assert ends == sorted(ends) and ends[-1] == layout.end

    whole, calls = run_to_end(target.encode(layout, Timer())), list(encoded_rows)
    counts = []
    for start in (1, *ends):
        encoded_rows.clear()
        rest = run_to_end(target.encode(layout, Timer(), start=start))
        wanted = whole.select(torch.arange(len(whole.ids)) >= start)
        deepstack = wanted.deepstack if rest.visual.any() else []
        torch.testing.assert_close(vars(rest), vars(wanted) | {"deepstack": deepstack}, rtol=0, atol=0)
        counts.append(len(encoded_rows))
    assert len(calls) == counts[0] > counts[1] > counts[2] > counts[3] == 0
