"""A stream's clock, its sampled frames, and the queue that drops them. None of this needs a model."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallelvlm.live import decoding
from parallelvlm.live.frames import Frame, FrameSampler, StaticFrames, StreamClock
from parallelvlm.live.queue import BURST_FRAMES, FrameQueue
from parallelvlm.options.live import WatchOptions

from support.cameras import flat

SCENE = np.random.default_rng(0).integers(60, 200, (9, 16, 3), np.uint8).repeat(40, 0).repeat(40, 1)


def noisy(picture, seed, sigma=8):
    return (picture + np.random.default_rng(seed).normal(0, sigma, picture.shape)).clip(0, 255).astype(np.uint8)


def changes(pictures):
    static = StaticFrames()
    return [number for number, picture in enumerate(pictures) if static(picture) is picture]


def with_patch(picture, rows, columns, level):
    patched = picture.copy()
    patched[rows, columns] = level
    return patched


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([100, 101, 102], [0, 1, 2]),
        ([0, 1, 9000, 9001], [0, 1, 1.25, 2.25]),
        ([50, 51, 0, 1], [0, 1, 1.25, 2.25]),
        ([0, 1, 0.5, 2], [0, 1, 1, 2]),
        ([None, None, None], [0, 0.25, 0.5]),
        ([7, 7, 7], [0, 0.25, 0.5]),
    ],
)
def test_the_clock_leaves_out_jumps_and_never_goes_back(stamps, times):
    clock = StreamClock()
    assert [clock.advance(stamp, guess=0.25, longest=10) for stamp in stamps] == times


def sampled(times, fps=1):
    sampler = FrameSampler(WatchOptions(fps=fps))
    return [frame for time in times if (frame := sampler.sample(time, lambda: flat(0)))]


def test_the_frame_nearest_to_each_beat_is_taken():
    assert [frame.time for frame in sampled([0.3 * number for number in range(11)])] == pytest.approx([0, 0.9, 2.1, 3])


@given(st.lists(st.floats(-0.1, 0.1), min_size=2, max_size=30))
def test_frames_that_come_at_about_the_sampling_rate_are_all_taken(jitters):
    assert len(sampled([5 + number + jitter for number, jitter in enumerate(jitters)])) == len(jitters)


def test_a_step_back_in_time_begins_a_new_run():
    first, second, third = sampled([10, 11, 3])
    assert first.run == second.run != third.run


def test_sensor_noise_is_no_change():
    assert changes([noisy(SCENE, seed) for seed in range(30)]) == [0]


def test_a_small_object_is_one():
    scenes = [SCENE] * 5 + [with_patch(SCENE, slice(200, 212), slice(300, 312), 0)] * 5 + [SCENE] * 5
    assert changes([noisy(scene, seed) for seed, scene in enumerate(scenes)]) == [0, 5, 10]


def test_so_is_a_faint_figure_in_the_dark():
    dark = flat(15, (360, 640))
    scenes = [dark] * 5 + [with_patch(dark, slice(100, 300), slice(300, 360), 27)] * 5
    assert changes([noisy(scene, seed, 4) for seed, scene in enumerate(scenes)]) == [0, 5]


def test_a_slow_change_adds_up():
    assert changes([flat(level, (360, 640)) for level in range(100, 130)]) == [0, 9, 18, 27]


def test_a_clock_in_the_picture_is_learnt_but_someone_at_its_side_is_not():
    def flickering(rows, columns):
        return changes([with_patch(SCENE, rows, columns, number * 97 % 256) for number in range(20)])

    assert max(flickering(slice(8, 28), slice(560, 580))) < 5
    assert flickering(slice(100, 300), slice(10, 70)) == flickering(slice(170, 190), slice(10, 30)) == list(range(20))


def frame(number, arrival, picture=None, run=0):
    return Frame(flat(number) if picture is None else picture, float(number), arrival, number, run)


def filled(frames, step=1, plays_bursts=False):
    queue = FrameQueue("door", step, 4, plays_bursts)
    for each in frames:
        queue.put(each)
    return queue


def numbers(frames):
    return [each.number for each in frames]


@pytest.mark.parametrize(("step", "left"), [(1, [5]), (2, [4, 5])])
def test_in_real_time_only_the_newest_frames_wait_and_it_says_so_once(caplog, step, left):
    queue = filled((frame(number, number) for number in range(6)), step)
    assert (numbers(queue.take()), queue.take(), queue.dropped) == (left, [], 6 - step)
    assert ["cannot keep up with door" in record.message for record in caplog.records] == [True]


def test_a_burst_waits_until_a_frame_comes_in_real_time():
    queue = filled(frame(number, 0) for number in range(6))
    assert [numbers(queue.take()) for _ in range(2)] == [[0], [1]]
    queue.put(frame(6, 6))
    assert (numbers(queue.waiting), queue.dropped) == ([6], 4)
    assert len(filled(frame(number, 0) for number in range(100)).waiting) == BURST_FRAMES


def test_a_slow_model_sees_frames_from_all_over_a_cameras_burst(monkeypatch):
    now, seen = [100.0], []
    monkeypatch.setattr("parallelvlm.live.queue.time", SimpleNamespace(monotonic=lambda: now[0]))
    queue = filled((frame(number, 100) for number in range(12)), plays_bursts=True)
    for seconds in (0.1, 0.1, 3, 3, 3, 3, 3):
        seen += numbers(queue.take())
        now[0] += seconds
    assert (seen, queue.dropped) == ([0, 1, 2, 3, 6, 9, 11], 5)


def test_repeats_are_not_dropped_and_are_taken_together(caplog):
    queue = filled(frame(number, number, SCENE) for number in range(9))
    assert [numbers(queue.take()) for _ in range(2)] == [[5], [6, 7, 8]]
    assert (queue.counts.static, queue.dropped, caplog.records) == (8, 0, [])


def test_half_a_pair_waits_for_the_end():
    queue = filled([frame(0, 0), frame(1, 0), frame(2, 0)], step=2)
    assert (numbers(queue.take(everything=True)), queue.wait(0)) == ([0, 1], False)
    queue.end()
    assert (queue.wait(0), numbers(queue.take()), queue.is_exhausted) == (True, [2], True)


def test_a_decoder_that_is_too_slow_skips_to_a_keyframe(monkeypatch, caplog):
    now, decoded = [0.0], []
    monkeypatch.setattr(decoding, "time", SimpleNamespace(monotonic=lambda: now[0]))
    reader = decoding.StreamReader(SimpleNamespace(name="door"), WatchOptions())
    packets = [SimpleNamespace(number=n, duration=1, time_base=0.1, is_keyframe=n % 20 == 0) for n in range(600)]
    with caplog.at_level(logging.WARNING):
        for packet in reader._keeping_up(packets):
            decoded.append(packet.number)
            now[0] += 0.3
            assert now[0] - packet.number * 0.1 < decoding.LATE_SECONDS + 0.5
    assert all(number % 20 == 0 or number - 1 in decoded for number in decoded)
    assert (decoded[-1] > 540, len(caplog.records)) == (True, 1)
