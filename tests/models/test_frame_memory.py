"""The frames that a decoder holds are its own, and no larger than its model takes them."""

import gc
import io
import os
import struct
import tracemalloc
import weakref

import numpy as np
import pytest
from PIL import Image

from parallelvlm import ParallelVLMError, Video, VideoError, VideoSpecDecoder, load_video
from parallelvlm.video import limits, picture

from support import tiny
from support.clips import write

LONG = {"max_new_tokens": 8, "min_new_tokens": 8}
QUESTIONS = ["What happens?", "And then?"]
LARGE = (960, 540)


def frames_of(seed, count=4, size=(112, 80)):
    return np.stack(tiny.pictures(seed, count, size))


def ids(answers):
    return [answer.token_ids for answer in answers]


@pytest.fixture
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


@pytest.mark.parametrize("size", [(112, 80), (32, 24)], ids=["shrunk", "enlarged"])
def test_a_chat_does_not_see_later_writes_to_an_array(decoder, size):
    buffer = frames_of(1, size=size)
    wanted, chat = ids(decoder.chat(Video(buffer.copy())).ask(QUESTIONS, **LONG)), decoder.chat(Video(buffer))
    buffer[:] = frames_of(2, size=size)
    assert ids(chat.ask(QUESTIONS, **LONG)) == wanted != ids(decoder.chat(Video(buffer)).ask(QUESTIONS, **LONG))


@pytest.mark.parametrize("kind", ["array", "npy"])
def test_a_stream_does_not_see_later_writes(plain, smol, tmp_path, kind):
    np.save(path := tmp_path / "a.npy", buffer := frames_of(1))
    source = Video(buffer) if kind == "array" else path
    stream = plain.stream(source, "Why?", **LONG)
    buffer[:] = frames_of(2)
    np.save(path, buffer)
    list(stream)
    first, second = (tiny.load_stock(smol).answer(Video(frames_of(seed)), "Why?", **LONG) for seed in (1, 2))
    assert stream.answer.token_ids == first != second
    assert plain.generate(source, "Why?", **LONG).token_ids == second


def test_a_chat_does_not_see_its_npy_file_overwritten(plain, smol, tmp_path):
    np.save(path := tmp_path / "a.npy", frames_of(1))
    chat, video = plain.chat(path), load_video(path)
    np.save(path, frames_of(2))
    assert np.array_equal(video.frames, frames_of(1))
    path.write_bytes(b"")  # reading a mapping of it would now end the process
    assert chat.ask("Why?", **LONG).token_ids == tiny.load_stock(smol).answer(video, "Why?", **LONG)


def test_a_video_that_is_replaced_before_its_frames_are_read_is_refused(plain, tmp_path):
    path = write(tmp_path / "a.mkv")
    stream, written = plain.stream(path, "Why?"), path.stat().st_mtime_ns
    write(path, first=100)
    os.utime(path, ns=(written, written + 10**9))
    with pytest.raises(VideoError, match=r"a\.mkv changed while it was being read"):
        list(stream)


def test_a_recording_may_grow_while_it_is_read(plain, smol, tmp_path):
    whole = write(tmp_path / "whole.ts").read_bytes()
    (path := tmp_path / "a.ts").write_bytes(whole)
    stream, video = plain.stream(path, "Why?", **LONG), load_video(path)
    with path.open("ab") as file:
        file.write(b"\x47\x1f\xff\x10".ljust(188, b"\xff"))  # a null packet
    list(stream)
    assert stream.answer.token_ids == tiny.load_stock(smol).answer(video, "Why?", **LONG)


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npy_file_gives_the_chosen_frames(tmp_path, order):
    np.save(path := tmp_path / "a.npy", np.asarray(frames := frames_of(1, 9), order=order))
    video = load_video(path, 3)
    assert (np.array_equal(video.frames, frames[::4]), video.timestamps, video.duration) == (True, [0, 4, 8], 9)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(VideoError, match=r"a\.npy is cut off"):
        load_video(path)


def test_the_limit_on_a_frame_covers_an_npy_file(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", frames_of(1))
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 112 * 80 - 1)
    with pytest.raises(VideoError, match="has frames of 112x80; the limit is"):
        load_video(tmp_path / "a.npy", max_pixels=100)


def test_shrinking_early_leaves_the_answer_as_it_was(decoder, stock):
    video = Video(np.random.default_rng(0).integers(0, 256, (3, 270, 480, 3), np.uint8))
    assert decoder.generate(video, "Why?", **LONG).token_ids == stock.answer(video, "Why?", **LONG)


def test_a_chat_lets_go_of_the_callers_array(decoder):
    frames = frames_of(1)
    chat, alive = decoder.chat(Video(frames)), weakref.ref(frames)
    chat.ask("Why?", max_new_tokens=1)
    del frames
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", ["a.mp4", "a.npy"])
def test_a_chat_never_holds_all_of_its_large_frames(plain, tmp_path, name):
    path, count = tmp_path / name, 32
    if name == "a.npy":
        np.save(path, frames_of(1, count, LARGE))
    else:
        tiny.save_clip(path, 1, count, size=LARGE)
    plain.chat(path, num_frames=1).ask(QUESTIONS, max_new_tokens=1)  # so that what is imported is not counted
    tracemalloc.start()  # which sees NumPy's arrays
    try:
        plain.chat(path, num_frames=count).ask(QUESTIONS, max_new_tokens=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * 3 * LARGE[0] * LARGE[1] / 4


def animation(kind, side):
    """Two small frames on a canvas that the header declares to be `side` pixels each way."""
    first, second = (Image.new("RGBA", (16, 16), colour) for colour in ("red", "blue"))
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=[second], duration=100)
    data = bytearray(file.getvalue())
    if kind == "webp":
        data[24:30] = 2 * (side - 1).to_bytes(3, "little")
    else:
        data[6:10] = struct.pack("<HH", side, side)
    return io.BytesIO(data)


@pytest.mark.parametrize("kind", ["webp", "gif"])
def test_a_few_bytes_cannot_declare_a_huge_animation(kind):
    assert load_video(animation(kind, 100)).frames.shape == (2, 100, 100, 3)
    with pytest.raises(VideoError, match="is an animation of 4200x4200; the limit"):
        load_video(animation(kind, 4200), max_pixels=10_000)


def test_running_out_of_memory_while_reading_says_what_to_lower(plain, clip, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(picture.Painter, "__call__", exhausted)
    for read in (load_video, plain.chat, lambda path: plain.generate(path, "Why?")):
        with pytest.raises(ParallelVLMError, match="out of memory while reading the video; lower num_frames"):
            read(clip)
