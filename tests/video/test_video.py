"""The reader: the right frames at the right times, upright and in the right colours."""

import io
import shutil
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parallelvlm import ParallelVLMError, Video, VideoError, load_video
from parallelvlm.options import FrameOptions
from parallelvlm.video import hdr, track
from parallelvlm.video.frames import sample
from parallelvlm.video.limits import fitted

from support.clips import colour_error, hdr_frame, numbers, picture, remux, tagged, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a sound file gets no warning


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return write(tmp_path_factory.mktemp("counted") / "clip.mp4")


def converted(**options):
    return lambda rgb: av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p", **options)


def hdr_form(transfer, number):
    tags = tagged(colorspace=9, color_primaries=9, color_trc=number)
    return partial(
        write, codec="libx265", layout="yuv420p10le", store=partial(hdr_frame, transfer=transfer), prepare=tags
    )


FORMS = {
    **dict.fromkeys(["a.mp4", "a.mkv", "a.ts", "a.flv"], write),
    "hevc.mov": partial(write, codec="libx265"),
    "xvid.avi": partial(write, codec="mpeg4"),
    "mjpeg.avi": partial(write, codec="mjpeg", layout="yuvj420p"),
    "browser vp9.webm": partial(write, codec="libvpx-vp9", live="1"),
    "browser vp8.webm": partial(write, codec="libvpx", live="1"),
    "fragmented.mp4": partial(write, movflags="frag_keyframe+empty_moov"),
    "an hour in.ts": partial(write, ticks=range(36000, 36060)),
    "bt709.mp4": partial(write, store=converted(dst_colorspace="ITU709"), prepare=tagged(colorspace=1)),
    "full range.webm": partial(
        write, codec="libvpx-vp9", store=converted(dst_color_range="JPEG"), prepare=tagged(color_range=2)
    ),
    "anamorphic.mp4": partial(write, store=converted(width=32), prepare=tagged(sample_aspect_ratio=Fraction(2))),
    "hlg.mov": hdr_form("hlg", hdr.HLG),
    "pq.mp4": hdr_form("pq", hdr.PQ),
    "long sound.mkv": lambda path: remux(path, write(path.with_name("in.mp4")), seconds_of_sound=20),
    "cover first.mkv": lambda path: remux(path, write(path.with_name("in.mp4")), cover="track"),
    "cover.mp4": lambda path: remux(path, write(path.with_name("in.mp4")), cover="flagged"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_right_frames_by_seeking(tmp_path, name, monkeypatch):
    monkeypatch.setattr(track.DecodedTrack, "reindex", lambda _: pytest.fail("it decoded the whole file"))
    video = load_video(FORMS[name](tmp_path / name), num_frames=4)
    assert (numbers(video), video.frames.shape, video.frames.dtype) == ([0, 20, 39, 59], (4, 48, 64, 3), np.uint8)
    assert [*video.timestamps, video.duration] == pytest.approx([0, 2, 3.9, 5.9, 6])
    assert colour_error(video) <= 12


def test_when_seeking_lands_wrongly_it_decodes_in_order(counted, tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="no timestamps; taking it to have 10 frames a second"):
        raw = load_video(write(tmp_path / "a.h264"), 4)
    unordered = load_video(write(tmp_path / "a.avi"), 4)
    assert numbers(load_video(tmp_path / "a.avi", fps=3)) == [round(beat * 10 / 3) for beat in range(18)]
    with pytest.warns(UserWarning, match="no timestamps"):
        assert numbers(load_video(write(tmp_path / "a.mjpeg", range(3), "mjpeg", layout="yuvj420p"))) == [0, 1, 2]
    monkeypatch.setattr(
        track, "decode", lambda *given, decode=track.decode: iter(()) if any(given[2:]) else decode(*given)
    )
    for video in (raw, unordered, load_video(counted, 4)):
        assert (numbers(video), video.timestamps) == ([0, 20, 39, 59], pytest.approx([0, 2, 3.9, 5.9]))


def test_frames_that_an_edit_list_hides_are_left_out(counted, tmp_path):
    video = load_video(remux(tmp_path / "a.mp4", counted, shift=-0.7), 99)
    assert (numbers(video), video.timestamps[0], video.duration) == (list(range(7, 60)), 0, pytest.approx(5.3))


@pytest.mark.parametrize("second_start", [30, 0], ids=["one clock", "the clock restarts"])
def test_joined_recordings_keep_one_size_and_one_timeline(tmp_path, second_start):
    larger = converted(width=128, height=96)
    parts = [write(tmp_path / "a.ts", range(100, 130))]
    parts += [write(tmp_path / "b.ts", range(100 + second_start, 130 + second_start), store=larger, first=30)]
    with pytest.warns(UserWarning, match="a break in its data"):
        video = load_video(io.BytesIO(b"".join(part.read_bytes() for part in parts)), 4)
    assert (numbers(video), video.size) == ([0, 20, 39, 59], (48, 64))
    assert video.timestamps == pytest.approx([0, 2, 3.9, 5.9])


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_or_flipped_picture_comes_upright(tmp_path, turns, flip):
    def store(rgb):
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(rgb[:, ::-1] if flip else rgb, -turns)))

    path = write(tmp_path / "a.mp4", range(3), store=store, prepare=lambda s: s.set_display_rotation(90 * turns, flip))
    video = load_video(path)
    assert (numbers(video), video.size, colour_error(video) < 9) == ([0, 1, 2], (48, 64), True)
    assert load_video(path, max_pixels=768).size == (24, 32)


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "bmp", "gif", "tiff"])
def test_a_still_image_is_one_frame(tmp_path, kind):
    Image.fromarray(picture(77)[:, :63]).save(tmp_path / "still", kind)
    video = load_video(tmp_path / "still")
    assert (numbers(video), video.timestamps, video.size, colour_error(video) < 9) == ([77], [0], (48, 63), True)


@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, "ROTATE_90"), (3, "ROTATE_180"), (2, "FLIP_LEFT_RIGHT"), (5, "TRANSPOSE")]
)
def test_a_photo_comes_upright(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(77)).transpose(Image.Transpose[stored]).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert numbers(load_video(tmp_path / "a.jpg")) == [77]


@pytest.mark.parametrize("kind", ["png", "webp", "gif"])
def test_what_is_transparent_is_white(tmp_path, kind):
    drawing = Image.new("RGBA", (64, 48))
    drawing.paste("black", (0, 0, 32, 48))
    drawing.save(tmp_path / "a", kind)
    for video in (load_video(tmp_path / "a"), Video([drawing])):
        assert video.frames[0, 9, [9, 55]].tolist() == [[0] * 3, [255] * 3]


def test_pictures_that_hold_more_than_one(tmp_path):
    first, *rest = (Image.fromarray(picture(number)) for number in (5, 6, 7))
    first.save(tmp_path / "gain map.jpg", "MPO", save_all=True, append_images=rest)
    first.save(tmp_path / "a.tiff", compression="jpeg")
    first.save(tmp_path / "a.webp", save_all=True, append_images=rest, duration=[100, 900, 500])
    assert [numbers(load_video(tmp_path / name)) for name in ("gain map.jpg", "a.tiff")] == [[5], [5]]
    video = load_video(tmp_path / "a.webp")
    assert (numbers(video), video.timestamps, video.duration) == ([5, 6, 7], [0, 0.1, 1], 1.5)


def test_a_pause_does_not_bunch_the_frames(tmp_path):
    path = write(tmp_path / "a.mkv", [*range(41), *range(600, 641)])
    assert load_video(path, fps=0.5).timestamps == [0, 2, 4, 60, 62, 64]
    assert load_video(path, 6).timestamps == [0, 2, 4, 60, 62, 64]
    assert numbers(load_video(path, start=10, end=20)) == [40]


def test_one_slide_with_narration_is_a_video(tmp_path):
    assert numbers(load_video(remux(tmp_path / "a.mp4", write(tmp_path / "in.mp4", [0]), seconds_of_sound=3))) == [0]


def test_highlights_roll_off_and_keep_their_order():
    ramp = np.linspace(0, 65535, 50).astype(np.uint16)[None]
    for transfer, white in ((hdr.PQ, 29), (hdr.HLG, 37)):
        grey = hdr.tone_map([ramp] * 3, 16, transfer, True)[0, :, 1].astype(int)
        assert (grey[0], (np.diff(grey) >= 0).all(), 240 < grey[white] < grey[white + 6] <= grey[-1]) == (0, True, True)


def test_rate_and_range(counted, tmp_path):
    assert numbers(load_video(counted, fps=1)) == [0, 10, 20, 30, 40, 50]
    assert load_video(counted, 3, start=1, end=3).timestamps == [1, 2, 3]
    assert numbers(load_video(counted, 500)) == list(range(60))
    slow = write(tmp_path / "a.mkv", range(0, 42000, 700))
    assert load_video(slow, 99, start="1:10", end="3:30.0").timestamps == [70, 140, 210]
    assert load_video(slow, 99, start="1:07:40").timestamps == [4060, 4130]
    with pytest.raises(VideoError, match="no frame after 9 s"):
        load_video(counted, start="9")


@pytest.mark.parametrize("time", ["1:75", "-3", "1:2:3:4", "", "soon", "nan", "1:", True])
def test_a_bad_time_is_refused(counted, time):
    with pytest.raises(ParallelVLMError, match="start must be"):
        load_video(counted, start=time)


def test_sampling_is_even_in_time_when_the_rate_varies(tmp_path):
    video = load_video(write(tmp_path / "a.mkv", [*range(30), *range(30, 130, 10)]), 5)
    assert (video.timestamps, numbers(video)) == ([0, 3, 6, 9, 12], [0, 30, 33, 36, 39])


@given(st.lists(st.floats(0, 100), min_size=1, max_size=40, unique=True), st.integers(1, 50))
def test_no_frame_is_taken_twice(times, count):
    chosen = sample(np.sort(times), FrameOptions(count))
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(count, len(times))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 10**7))
def test_a_cap_on_pixels_holds_and_never_enlarges(height, width, cap):
    down, across = fitted((height, width), cap)
    assert (1 <= down * across <= cap, down <= height, across <= width) == (True, True, True)
    assert (down + 1) * (across + 1) > min(cap, height * width)


def test_any_name_or_a_file_object(counted, tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    named = [shutil.copy(counted, tmp_path / name) for name in ("12:30:05.mp4", "100%d видео.jpg", "bare", "a.m3u8")]
    with counted.open("rb") as file:
        for source in (*named, file, file, io.BytesIO(counted.read_bytes()), Pipe(counted.read_bytes())):
            assert numbers(load_video(source, 2)) == [0, 59]


def test_a_video_from_the_callers_frames(tmp_path):
    frames = np.stack([picture(number) for number in range(3)])
    assert (Video(list(frames)).timestamps, Video(frames, [0, 0.5, 1]).duration) == ([0, 1, 2], 1.5)
    np.save(tmp_path / "a.npy", frames)
    for source in (Video([Image.fromarray(frame) for frame in frames]), tmp_path / "a.npy"):
        video = load_video(source, start="0:01", max_pixels=800)
        assert (numbers(video), video.timestamps, video.size) == ([1, 2], [1, 2], (24, 32))
    for bad in [(frames / 255,), (frames[0],), (frames[:0],), (frames, [0, 1]), (frames, [2, 1, 0]), (frames, None, 1)]:
        with pytest.raises(VideoError):
            Video(*bad)
