"""Work that is done ahead of a question: it changes no token, and gives way."""

import threading

import pytest

from parallelvlm import Cancelled, VideoSpecDecoder
from parallelvlm.engine.call import run
from parallelvlm.engine.request import Handling
from parallelvlm.errors import OptionError

from support import tiny
from support.drafters import random_checkpoint

LONG, SHORT = tiny.decoded_video(1, 8), tiny.decoded_video(2, 8)
pytestmark = pytest.mark.usefixtures("prompt_reads")


def exactly(tokens):
    return {"max_new_tokens": tokens, "min_new_tokens": tokens}


@pytest.fixture
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


def begun(decoder, video, frames=2, **handling):
    """A preparation that has encoded some frames."""
    session = decoder.chat(video)._session
    call = session.preparing_call([], None, *([Handling(**handling)] if handling else []))
    call.start()
    decoder._engine.wait(lambda: call.request.timer.encoded_frames >= frames)
    return call


@pytest.mark.parametrize("drafter", ["none", "auto", "self", "small", "block", "quantized"])
def test_a_prepared_video_is_answered_as_stock_would_with_no_encoding(stock, decoder, drafter, clip, video, tmp_path):
    random_checkpoint(decoder).save(tmp_path)
    draft_model = {"small": stock.folder, "block": tmp_path}.get(drafter)
    ours = VideoSpecDecoder.from_pretrained(stock.folder, drafter, draft_model, 0.5, "cpu")
    ours.prepare(clip, num_frames=8)
    answer = ours.generate(clip, "Why?", num_frames=8, max_new_tokens=12)
    assert answer.token_ids == stock.answer(video, "Why?", max_new_tokens=12)
    assert (answer.stats.encoded_frames, answer.stats.reused_tokens > answer.stats.visual_tokens) == (0, True)


def test_its_chat_holds_the_video_and_the_history_whatever_the_cache(smol):
    decoder, history = tiny.load_plain(smol), [("Who is there?", "A ball is there. " * 4)]
    cold = decoder.chat(LONG, history=history).ask("Why?", max_new_tokens=8)
    warm = decoder.prepare(LONG, history=history).ask("Why?", max_new_tokens=8)
    assert (warm.token_ids, warm.stats.encoded_frames) == (cold.token_ids, 0)
    assert warm.stats.prompt_tokens - warm.stats.reused_tokens < 20


def test_it_reports_progress_and_can_be_stopped(plain):
    stages, stop = [], threading.Event()
    with pytest.raises(Cancelled):
        plain.prepare(LONG, on_progress=lambda progress: progress.done < 2)
    with pytest.raises(Cancelled):
        plain.chat(LONG).prepare(lambda progress: stop.set() if progress.done == 4 else None, stop)
    plain.prepare(LONG, on_progress=lambda progress: stages.append(progress.stage))
    assert list(dict.fromkeys(stages)) == ["vision", "prefill"]
    with pytest.raises(OptionError, match="max_new_tokens is not supported"):
        plain.prepare(LONG, max_new_tokens=3)


def test_it_stands_still_for_a_question_about_another_video(plain):
    call = begun(plain, LONG)
    plain.generate(SHORT, "Why?", **exactly(8))
    assert call.request.timer.encoded_frames == 2
    assert run(call)[0].stats.encoded_frames == 8


def test_with_little_patience_it_goes_on_beside_the_question(plain):
    call = begun(plain, LONG, patience=1e-9)
    plain.generate(SHORT, "Why?", **exactly(40))
    assert call.request.is_finished
    call.close()


def test_a_question_about_its_video_waits_for_the_rest_and_sees_the_progress(plain, smol):
    call, seen = begun(plain, LONG, 3), []
    answer = plain.generate(LONG, "Why?", max_new_tokens=8, on_progress=seen.append)
    assert answer.token_ids == tiny.load_stock(smol).answer(LONG, "Why?", max_new_tokens=8)
    assert [progress.done for progress in seen if progress.stage == "vision"] == [4, 5, 6, 7, 8]
    assert (answer.stats.encoded_frames, run(call)[0].stats.encoded_frames) == (0, 8)


def test_a_question_takes_over_from_one_that_is_cancelled(plain, smol):
    call = begun(plain, LONG, 3)
    answer = plain.generate(LONG, "Why?", max_new_tokens=8, on_progress=lambda _: call.close())
    assert answer.token_ids == tiny.load_stock(smol).answer(LONG, "Why?", max_new_tokens=8)
    assert 0 < answer.stats.encoded_frames <= 5


def test_it_gives_up_its_memory_to_a_question_and_then_goes_on(smol):
    decoder = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu", batch_memory_mb=0.001)
    first = (call := begun(decoder, LONG)).request
    decoder.generate(SHORT, "Why?", **exactly(4))
    assert (first.is_finished, first.timer.encoded_frames) == (True, 2)
    run(call)
    assert decoder.generate(LONG, "Why?", max_new_tokens=1).stats.encoded_frames == 0


def test_frames_that_depend_on_the_question_are_only_scanned(plain, clip, siglip):
    stages = set()
    options = {"select": "question", "frame_model": siglip, "num_frames": 2}
    plain.prepare(clip, on_progress=lambda progress: stages.add(progress.stage), **options)
    assert stages == {"scan"}
