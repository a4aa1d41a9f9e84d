import io
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallelvlm import Video, VideoError, VideoSpecDecoder, load_video
from parallelvlm.models.template import video_metadata
from parallelvlm.options import FrameOptions
from parallelvlm.video.frames import sample


def write(path, ticks=range(60), codec="libx264", turn=0):
    """Frame i is grey at level 4 i, with a white top-left corner. A tick is a tenth of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10, options={"g": "12", "bf": "2"})
        stream.width, stream.height = 64, 48
        if turn:
            stream.set_display_rotation(turn)
        for index, tick in enumerate(ticks):
            picture = np.full((48, 64, 3), 4 * index, np.uint8)
            picture[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(video):
    return np.round(video.frames[:, 24:40, 24:40].mean((1, 2, 3)) / 4).astype(int).tolist()


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return write(tmp_path_factory.mktemp("counted") / "clip.mp4")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
def test_frames_come_back_with_their_times(tmp_path, name):
    video = load_video(write(tmp_path / name), num_frames=4)
    assert (numbers(video), video.frames.shape, video.frames.dtype) == ([0, 20, 39, 59], (4, 48, 64, 3), np.uint8)
    assert [*video.timestamps, video.duration] == pytest.approx([0, 2, 3.9, 5.9, 6])


def test_rate_and_range(counted):
    assert numbers(load_video(counted, fps=1)) == [0, 10, 20, 30, 40, 50]
    assert load_video(counted, 3, start=1, end=3).timestamps == [1, 2, 3]
    assert len(load_video(counted, 500)) == 60
    with pytest.raises(VideoError, match="no frame after 9 s"):
        load_video(counted, start=9)


def test_sampling_is_even_in_time_when_the_rate_varies(tmp_path):
    video = load_video(write(tmp_path / "a.mkv", [*range(30), *range(30, 130, 10)]), 5)
    assert (video.timestamps, numbers(video)) == ([0, 3, 6, 9, 12], [0, 30, 33, 36, 39])


@given(st.lists(st.floats(0, 100), min_size=1, max_size=40, unique=True), st.integers(1, 50))
def test_no_frame_is_taken_twice(times, count):
    chosen = sample(np.sort(times), FrameOptions(count))
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(count, len(times))


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_picture_comes_upright(tmp_path, counted, turn):
    wanted = np.rot90(load_video(counted, 2).frames, turn // 90, (1, 2))
    assert np.array_equal(load_video(write(tmp_path / "a.mp4", turn=turn), 2).frames, wanted)


def test_any_name_or_a_file_object(counted, tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    named = [shutil.copy(counted, tmp_path / name) for name in ("12:30:05.mp4", "100%d видео.jpg", "bare")]
    for source in (*named, io.BytesIO(counted.read_bytes()), Pipe(counted.read_bytes())):
        assert numbers(load_video(source, 2)) == [0, 59]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"<html>", "not a video"),
        (b"ffconcat version 1.0\nfile clip.mp4\n", "not a video"),
        (None, "no index"),
    ],
)
def test_what_is_not_a_video_is_named(counted, content, problem, monkeypatch):
    monkeypatch.chdir(counted.parent)
    path = counted.with_name("bad.mp4")
    path.write_bytes(counted.read_bytes()[:900] if content is None else content)
    with pytest.raises(VideoError, match=problem):
        load_video(path)


def test_a_cut_off_file_gives_what_it_has_and_says_so(tmp_path):
    data = write(tmp_path / "a.mkv").read_bytes()
    with pytest.warns(UserWarning, match=r"cut off: \d.\d s of 6.\d s"):
        video = load_video(io.BytesIO(data[: len(data) * 3 // 4]), 3)
    assert numbers(video) == [round(time * 10) for time in video.timestamps]


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_damage_found_while_encoding_gives_the_answer_for_what_decodes(counted, smol, tmp_path):
    data, path = bytearray(counted.read_bytes()), tmp_path / "damaged.mp4"
    with av.open(counted) as container:
        for packet in list(container.demux())[48:-1]:
            data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="48 of 60 frames"):
        video = load_video(path)
    decoder = VideoSpecDecoder.from_pretrained(smol)
    assert len({tuple(decoder.generate(each, "Why?", max_new_tokens=9).token_ids) for each in (path, video)}) == 1


def test_a_video_from_the_callers_frames():
    frames = np.zeros((3, 4, 6, 3), np.uint8)
    assert (Video(list(frames)).timestamps, Video(frames, [0, 0.5, 1]).duration) == ([0, 1, 2], 1.5)
    for bad in [(frames / 255,), (frames[0],), (frames[:0],), (frames, [0, 1]), (frames, [2, 1, 0]), (frames, None, 1)]:
        with pytest.raises(VideoError):
            Video(*bad)


def test_processors_are_told_the_true_times():
    metadata = video_metadata([1.0, 1.4, 1.8], 9)
    assert (metadata.timestamps, metadata.sampled_fps, metadata.duration) == ([1.0, 1.4, 1.8], pytest.approx(2.5), 9)
