"""Standing questions, on recordings and on pushed frames."""

import io
import threading
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parallelvlm import load_video
from parallelvlm.live.events import Trigger
from parallelvlm.live.turns import Turns
from parallelvlm.options.live import EventOptions
from parallelvlm.video.render import write_clip

from support import clips, tiny
from support.cameras import BRIGHT, DARK, flat, say_yes_to_light, until, write_levels

LEVELS = [DARK, DARK, BRIGHT, BRIGHT, DARK, DARK, BRIGHT, BRIGHT, DARK]
WANTED = [("start", 2), ("end", 4), ("start", 6), ("end", 8)]


@pytest.fixture
def plain(smol, monkeypatch):
    say_yes_to_light(monkeypatch)
    return tiny.load_plain(smol)


def kinds_and_times(events):
    return [(event.kind, event.time) for event in events]


def triggered(probabilities, **options):
    trigger = Trigger("Is it?", EventOptions(**options))
    return kinds_and_times(filter(None, map(trigger.update, range(len(probabilities)), probabilities)))


def test_between_its_thresholds_an_answer_stays_as_it_was():
    wavering = [0.59, 0.61, 0.55, 0.62, 0.51, 0.49, 0.58, 0.3]
    assert triggered(wavering) == [("start", 1), ("end", 5)]
    assert triggered(wavering, end_threshold=0.4) == [("start", 1), ("end", 7)]
    assert len(triggered(wavering, end_threshold=0.6)) == 4


@given(st.lists(st.floats(0, 1)), st.floats(0.01, 0.99))
def test_starts_and_ends_alternate(probabilities, threshold):
    kinds = [kind for kind, _ in triggered(probabilities, threshold=threshold)]
    assert all(one != other for one, other in pairwise(["end", *kinds]))
    assert bool(kinds) == any(probability >= threshold for probability in probabilities)


def test_a_recording_gives_all_of_its_events_each_time_whatever_came_before(plain, tmp_path):
    with plain.watch(write_levels(tmp_path / "a.mp4", LEVELS), window=2) as live:
        until(lambda: live.ask("Why?", max_new_tokens=1).frame_times[-1] >= 2)  # it plays at its own pace meanwhile
        assert kinds_and_times(islice(live.events("Is it light?"), 1)) == WANTED[:1]
        events = list(live.events("Is it light?", ["Is it day?", "Is it light?"]))
        assert kinds_and_times(events[::2]) == kinds_and_times(events[1::2]) == WANTED
        assert [event.question for event in events[:2]] == ["Is it light?", "Is it day?"]
        assert events[0].probability == pytest.approx(BRIGHT / 255, abs=0.02)
        assert (live.status[:4], live.window.times) == (("ended", 9, 4, 0), [7, 8])


def test_a_recording_has_the_frames_of_load_video_and_none_is_dropped(decoder, tmp_path):
    data = clips.write(tmp_path / "a.mp4", range(45)).read_bytes()
    windows = [each.window for each in decoder.watch(io.BytesIO(data), fps=2, window=2).observations()]
    seen = {time: frame for window in windows for time, frame in zip(window.times, window.video.frames, strict=True)}
    wanted = load_video(io.BytesIO(data), fps=2)
    assert list(seen)[:9] == pytest.approx(wanted.timestamps)
    assert np.array_equal(list(seen.values())[:9], wanted.frames)


def test_a_slow_reader_of_pushed_frames_loses_no_event(plain):
    with plain.watch(None, window=1) as live:
        observations = live.observations("Is it light?")
        for second, level in enumerate(LEVELS):
            live.push(flat(level), second)
            until(lambda second=second: (window := live._watcher._window) and window.times == [second])
    observations = list(observations)
    assert kinds_and_times(event for each in observations for event in each.events) == WANTED
    assert len(observations) == len(WANTED)


def test_frames_that_are_pushed_in_a_burst_all_give_their_events_before_it_closes(plain):
    with plain.watch(None, window=1) as live:
        events = live.events("Is it light?")
        for second, level in enumerate(LEVELS):
            live.push(flat(level), 100 * second)
    assert kinds_and_times(events) == [(kind, 100 * second) for kind, second in WANTED]


def test_a_question_that_comes_late_begins_with_the_present_window(plain):
    with plain.watch(None) as live:
        live.push(flat(BRIGHT), 7)
        until(lambda: live.status.delay)
        assert kinds_and_times([next(live.events("Is it light?"))]) == [("start", 7)]


def test_closing_ends_a_loop_on_another_thread(plain):
    live, seen = plain.watch(None), []
    (thread := threading.Thread(target=seen.extend, args=(live.events("Is it light?"),))).start()
    live.push(flat(BRIGHT), 0)
    until(lambda: seen)
    live.close()
    thread.join(60)
    assert (thread.is_alive(), live.status.state) == (False, "ended")


def test_cameras_get_their_turns_in_order():
    turns, stop, order = Turns(), threading.Event(), []

    def camera(name):
        for left in (2, 1, 0):
            with turns.turn(stop):
                order.append(name)
                until(lambda left=left: not left or len(turns._line) == 3)

    threads = [threading.Thread(target=camera, args=(name,)) for name in "abc"]
    with turns.turn(stop):
        for count, thread in enumerate(threads, 2):
            thread.start()
            until(lambda count=count: len(turns._line) == count)
    for thread in threads:
        thread.join()
    assert "".join(order) == "abcabcabc"


def test_two_loops_over_one_file_object_each_get_all_of_it(plain):
    noise = np.random.default_rng(0).integers(0, 256, (12, 256, 256, 3), np.uint8)  # more than FFmpeg reads at once
    write_clip(file := io.BytesIO(), map(Image.fromarray, noise), 1)
    with plain.watch(file, window=1) as live:
        pairs = zip(live.observations(), live.observations(), strict=True)
        assert [one.window.times + other.window.times for one, other in pairs] == [[time, time] for time in range(12)]


def test_a_recording_that_is_cut_off_says_so(plain, tmp_path, caplog):
    path = clips.write(tmp_path / "a.mp4", range(200), movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert 5 < len(list(plain.watch(path).observations())) < 18
    assert "of its 0:20" in caplog.text
