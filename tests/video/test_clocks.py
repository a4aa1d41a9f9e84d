"""A file's times are those at which its frames are meant to be shown, whatever its clock did."""

import warnings
from fractions import Fraction

import av
import pytest
from transformers.video_utils import VideoMetadata

from parallelvlm import VideoSpecDecoder, load_video

from support.clips import CODEC_OPTIONS, numbers, picture, remux, write
from support.tiny import load_stock

FAR = 2_000_000  # tenths of a second: 55 hours


def read_all(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return load_video(path, 1000), " ".join(str(each.message) for each in caught)


def evenly_timed(video, count):
    return [*video.timestamps, video.duration] == pytest.approx([number / 10 for number in range(count + 1)])


def edited(path, source, edit):
    """`edit` takes a packet's number and the packet, and gives the packet to store."""
    with av.open(str(source)) as original, av.open(str(path), "w") as out:
        stream = out.add_stream_from_template(original.streams.video[0])
        for number, packet in enumerate(packet for packet in original.demux() if packet.size):
            stored = edit(number, packet)
            stored.stream = stream
            out.mux(stored)
    return path


@pytest.mark.parametrize(
    "starts", [(600, 1), (5000, 1), (1, 3600)], ids=["minutes back", "hours back", "an hour forward"]
)
def test_joined_recordings_follow_one_another(tmp_path, starts):
    parts = [
        remux(
            tmp_path / "part.ts", write(tmp_path / "part.mp4", range(40), first=40 * number), shift=start
        ).read_bytes()
        for number, start in enumerate(starts)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    video, _ = read_all(tmp_path / "a.ts")
    assert (numbers(video), evenly_timed(video, 80)) == (list(range(80)), True)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
@pytest.mark.parametrize(
    "ticks",
    [[*range(59), 10_000], [0, *range(10_000, 10_059)], [*range(30), *range(FAR // 5, FAR // 5 + 30)]],
    ids=["a stray last frame", "a stray first frame", "a jump"],
)
def test_times_far_out_of_line_are_closed_up_with_a_warning(tmp_path, name, ticks):
    if name != "a.ts" and ticks[30] > 10_059:  # there, a pause of 11 hours is believed
        ticks = [*range(30), *range(FAR, FAR + 30)]
    video, warned = read_all(write(tmp_path / name, ticks))
    assert (numbers(video), evenly_timed(video, 60), "far out of line" in warned) == (list(range(60)), True, True)


def test_one_stray_time_in_the_middle_does_not_stretch_the_video(tmp_path):
    def stray(number, packet):
        packet.pts += 3_600_000 * (number == 20)  # milliseconds
        return packet

    video, warned = read_all(edited(tmp_path / "a.mkv", write(tmp_path / "in.mkv", codec="libvpx"), stray))
    assert (numbers(video), evenly_timed(video, 60), "far out of line" in warned) == (list(range(60)), True, True)


@pytest.mark.parametrize(("name", "pause"), [("a.mkv", 3600), ("a.mp4", 3600), ("a.ts", 8)])
def test_a_pause_is_kept(tmp_path, name, pause):
    video, warned = read_all(write(tmp_path / name, [*range(30), *range(10 * pause, 10 * pause + 30)]))
    assert (video.timestamps[29:31], warned) == (pytest.approx([2.9, pause]), "")


def test_hidden_frames_are_not_damage(tmp_path):
    hidden = (5, 17, 30, 41)

    def hide(number, packet):
        data = bytearray(bytes(packet))
        data[0] &= ~0x10 if number in hidden else 0xFF  # VP8's show_frame bit
        stored = av.Packet(bytes(data))
        stored.pts, stored.dts, stored.time_base = packet.pts, packet.dts, packet.time_base
        stored.is_keyframe = packet.is_keyframe
        return stored

    video, warned = read_all(edited(tmp_path / "a.webm", write(tmp_path / "in.webm", codec="libvpx"), hide))
    assert (numbers(video), warned) == ([number for number in range(60) if number not in hidden], "")


def constant(path, rate, count):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, dict(CODEC_OPTIONS["libx264"]), width=64, height=48)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number))
            frame.pts, frame.time_base = number, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("rate", ["30", "60", "30000/1001", "24000/1001"])
def test_at_a_constant_rate_a_time_is_the_frames_number_over_the_rate(tmp_path, name, rate):
    video = load_video(constant(tmp_path / name, Fraction(rate), 50), 50)
    assert video.timestamps == [number / float(Fraction(rate)) for number in range(50)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("rate", [30, 60])
def test_qwen3_is_given_stocks_prompt(checkpoint, tmp_path, name, rate):
    """A pair's mean time often ends in a 5, where the last bit decides how its label is rounded."""
    stock, options = load_stock(checkpoint("qwen3")), {"max_new_tokens": 4, "min_new_tokens": 4}
    decoder = VideoSpecDecoder(stock.model, stock.processor, "none")
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "Why?"}]}
    for count in (44, 56, 61):
        video = load_video(path := constant(tmp_path / f"{count}{name}", Fraction(rate), count), 32)
        inputs = stock.processor(
            text=[stock.processor.apply_chat_template([message], add_generation_prompt=True)],
            videos=[[video.frames]],
            video_metadata=[VideoMetadata(count, float(rate), frames_indices=numbers(video))],
            do_sample_frames=False,
            return_tensors="pt",
        )
        ours, stocks = (
            decoder.generate(path, "Why?", num_frames=32, **options),
            decoder.generate_from_inputs(inputs, **options),
        )
        assert ours.token_ids == stock.generate(inputs, **options)
        assert ours.gaps == pytest.approx(stocks.gaps, abs=1e-4)  # one other digit in the prompt would move them
