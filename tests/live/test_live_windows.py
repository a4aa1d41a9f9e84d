"""Pushed frames: the window that they make, what it costs, and its answers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from parallelvlm import ParallelVLMError, VideoError, VideoSpecDecoder
from parallelvlm.engine.prefill import Prefiller
from parallelvlm.errors import OptionError
from parallelvlm.live.frames import Frame
from parallelvlm.live.window import WORDING, SlidingWindow, StreamMemory
from parallelvlm.options import PromptOptions
from parallelvlm.options.live import WatchOptions
from parallelvlm.vision.tower import Tower

from support import tiny
from support.cameras import flat, until

PICTURES = [np.asarray(picture) for picture in tiny.pictures(3, 12)]


@pytest.fixture
def plain(smol):
    return tiny.load_plain(smol)


@pytest.fixture
def work(monkeypatch):
    """How often the tower has run, and how many prefixes have been built."""
    counts = {"tower": 0, "prefix": 0}

    def count(owner, method, name):
        def counted(*arguments):
            counts[name] += 1
            return original(*arguments)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, counted)

    count(Tower, "__call__", "tower")
    count(Prefiller, "_build_prefix", "prefix")
    return counts


@pytest.mark.families(*tiny.FAMILIES)
def test_an_answer_is_stocks_on_the_window_and_each_frame_is_encoded_once(stock, decoder, work):
    with decoder.watch(None, window=4, system="Be brief.") as live:
        for first in range(0, 10, 2):
            for number in (first, first + 1):
                live.push(PICTURES[number], 100 + number)
            answer, shown = live.ask("Why?", max_new_tokens=8), range(max(first - 2, 0), first + 2)
            assert np.array_equal(live.video.frames, [PICTURES[number] for number in shown])
            assert answer.token_ids == stock.answer(live.video, "Why?", "Be brief.", max_new_tokens=8)
            assert answer.frame_times == [100 + number for number in shown]
            work["tower"] *= first > 2  # Qwen3-VL's frames may change their size while the window fills
        assert live.video.timestamps == [0, 1, 2, 3]
    assert work["tower"] == 6 // decoder._engine.target.family.pictures_per_frame


@pytest.mark.parametrize("window", [1, 3])
def test_any_count_of_frames_is_answered_as_generate_would(decoder, window):
    with decoder.watch(None, window=window) as live:
        for number in range(5):
            live.push(PICTURES[number], number)
            assert np.array_equal(live.video.frames[-1], PICTURES[number])
            wanted = decoder.generate(live.video, "Why?", max_new_tokens=6, do_sample=True, seed=1)
            assert live.ask("Why?", max_new_tokens=6, do_sample=True, seed=1).token_ids == wanted.token_ids


def test_the_window_is_prefilled_before_the_question_comes(plain, work):
    with plain.watch(None) as live:
        observations = live.observations()
        live.push(PICTURES[0])
        next(observations)
        assert work == {"tower": 1, "prefix": 1}
        answers = live.ask(["Why?", "Who?"], max_new_tokens=4)
        assert "".join(live.stream("Who?", max_new_tokens=4)) == answers[1].text
        assert work == {"tower": 1, "prefix": 1}


def test_standing_questions_share_a_prefill_and_have_generates_probabilities(decoder, work):
    questions = ["Is there a ball?", "Is it <image> dark?", "Is it red?"]
    with decoder.watch(None, window=2) as live:
        observations = live.observations(*questions)
        live.push(PICTURES[0], 0)
        live.push(PICTURES[1], 1)
        window, probabilities, _ = next(each for each in observations if len(each.window.times) == 2)
    assert work["prefix"] == 2 // decoder._engine.target.family.pictures_per_frame
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}, "choices": ["Yes", "No"], "max_new_tokens": 1}
    for question in questions:
        wanted = decoder.generate(window.video, WORDING.format(question), **no_thinking).probabilities["Yes"]
        assert probabilities[question] == pytest.approx(wanted, abs=1e-5)


def test_a_scene_that_does_not_change_costs_no_work_once_it_fills_the_window(plain, work):
    noise = np.random.default_rng(0)
    with plain.watch(None, window=3) as live:
        observations = live.observations("Is it dark?")
        for second in range(12):
            live.push(flat(60, (144, 256)) + noise.integers(0, 6, (144, 256, 3), np.uint8), 1.01 * second)
            assert next(observations).window.times[-1] == 1.01 * second
        assert (work, live.status[:4]) == ({"tower": 1, "prefix": 3}, ("watching", 12, 11, 0))
    with plain.watch(None, reuse_static=False) as live:
        live.push(flat(60), 0)
        live.push(flat(61), 1)
        assert live.video.frames[:, 0, 0, 0].tolist() == [60, 61]


def test_a_pushed_picture_is_copied_and_scaled_and_a_new_size_starts_the_window_anew(plain):
    with plain.watch(None, max_pixels=48 * 64) as live:
        live.push(reused := flat(10), 0)
        reused[:] = 200
        live.push(flat(100, (96, 128)), 1)
        assert live.video.frames[:, 0, 0, 0].tolist() == [10, 100]
        live.push(flat(10, (32, 32)), 2)
        assert (live.video.frames.shape, live.ask("Why?", max_new_tokens=2).frame_times) == ((1, 32, 32, 3), [2])


@pytest.mark.parametrize(("kind", "kept"), [("smolvlm", [[0, 1], [5, 6], [6, 9]]), ("qwen3", [[0, 1], [5, 6], [9]])])
def test_a_dropped_frame_keeps_its_place_in_the_window(checkpoint, kind, kept):
    engine = tiny.load_plain(checkpoint(kind))._engine
    sliding = SlidingWindow(StreamMemory(engine, PromptOptions()), WatchOptions(window=4))
    steps = [[Frame(PICTURES[number], number, 0, number, 0) for number in step] for step in ([0, 1], [5, 6], [9])]
    assert [sliding.slide(step).times for step in steps] == kept


def test_old_windows_are_freed_and_the_decoders_cache_is_left_alone(smol):
    decoder = VideoSpecDecoder.from_pretrained(smol, device="cpu")
    prefixes, sizes = decoder._engine.prefixes, []
    gc.disable()  # a cycle would keep each window's KV cache until the next collection
    try:
        with decoder.watch(None, window=2) as live:
            observations = live.observations("Is it red?")
            for second, picture in enumerate(tiny.pictures(4, 24)):
                live.push(picture, second)
                next(observations).window.ask("Why?", max_new_tokens=3)
                sizes.append((len(prefixes._in_use), live._watcher._memory.frames.nbytes))
    finally:
        gc.enable()
    assert (prefixes.recent.nbytes, max(sizes)[0] <= 3, sizes[-1][1]) == (0, True, sizes[10][1])


def test_a_repeated_question_is_drafted_from_its_last_answer(smol):
    decoder = VideoSpecDecoder.from_pretrained(smol, "lookup", device="cpu", prefill_cache_mb=0, draft_size=7)
    options = {"max_new_tokens": 33, "min_new_tokens": 33, "do_sample": True, "temperature": 50.0, "seed": 1}
    with decoder.watch(None, window=1, reuse_static=False) as live:
        live.push(PICTURES[0], 0)
        first = live.ask("Why?", **options)
        live.push(PICTURES[0], 1)
        second = live.ask("Why?", **options)
        assert second.token_ids == decoder.generate(live.video, "Why?", **options).token_ids
    assert second.stats.target_passes < first.stats.target_passes / 2


def test_steady_questions_do_not_stop_the_camera(plain, monkeypatch):
    monkeypatch.setattr("parallelvlm.live.window.PATIENCE_SECONDS", 0.01)
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            plain.generate(messages=[{"role": "user", "content": "Why?"}], max_new_tokens=50, ignore_eos=True)

    with plain.watch(None) as live, ThreadPoolExecutor(2) as threads:
        try:
            asking = [threads.submit(keep_asking) for _ in range(2)]
            live.push(PICTURES[0])
            until(lambda: live.status.delay)
        finally:
            done.set()
    assert [future.result() for future in asking] == [None, None]


def test_a_watch_that_is_forgotten_ends_its_thread(plain):
    live = plain.watch(None)
    live.push(PICTURES[0])
    worker = live._watcher._worker
    del live
    worker.join(60)
    assert not worker.is_alive()


def test_a_window_that_cannot_fit_the_context_is_an_error_to_every_caller(plain, monkeypatch):
    monkeypatch.setattr(type(plain._engine.target.family), "context", 20)
    with plain.watch(None) as live:
        events = live.events("Is it red?")
        live.push(PICTURES[0])
        for call in (lambda: next(events), lambda: live.ask("Why?"), lambda: live.push(PICTURES[1])):
            with pytest.raises(ParallelVLMError, match="context holds 20"):
                call()


def test_mistakes_are_named(plain, clip):
    for options, problem in [
        ({"fps": 0}, "fps must be"),
        ({"window": 10**6}, "window must be"),
        ({"num_frames": 4}, "num_frames is not supported"),
        ({"chat_template_kwargs": {"tone": 1}}, "does not use"),
    ]:
        with pytest.raises(OptionError, match=problem):
            plain.watch(None, **options)
    with plain.watch(None) as live:
        for call, kind, problem in [
            (lambda: live.ask("Why?"), VideoError, "no frame yet"),
            (lambda: live.push(np.zeros((4, 4))), VideoError, "uint8"),
            (lambda: live.push(flat(0), float("nan")), OptionError, "seconds must be"),
            (lambda: live.events(), OptionError, "give a standing question"),
            (lambda: live.events(" "), OptionError, "some text"),
            (lambda: live.events("word " * 40_000), OptionError, "up to 2,000 characters"),
            (lambda: live.events(["Is it?"] * 99), OptionError, "the limit is 32"),
            (lambda: live.events("Is it?", threshold=0.5, end_threshold=0.7), OptionError, "must not be above"),
        ]:
            with pytest.raises(kind, match=problem):
                call()
        live.push(flat(0), 0)
    assert live.ask("Why?", max_new_tokens=1).frame_times == [0]
    with pytest.raises(ParallelVLMError, match="has been closed"):
        live.push(flat(0), 1)
    with plain.watch(clip) as live, pytest.raises(OptionError, match=r"only watch\(None\)"):
        live.push(flat(0))
