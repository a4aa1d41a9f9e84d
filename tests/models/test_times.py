"""The model is told when each frame was shown."""

import re

import pytest

from parallelvlm import VideoSpecDecoder, load_video

from support.clips import write

# Options, and the times that they take from a file with 30 frames in its first 3 s and then one a second.
CASES = {
    "variable rate": ({"num_frames": 4}, [0, 24, 48, 72]),
    "odd count": ({"num_frames": 5}, [0, 18, 36, 54, 72]),
    "a late range": ({"fps": 0.5, "start": "1:02", "end": 66}, [62, 64, 66]),
    "one frame": ({"num_frames": 1}, [36]),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("times") / "a.mkv", [*range(30), *range(30, 730, 10)])


@pytest.fixture(params=CASES)
def told(request, checkpoint, path):
    options, times = CASES[request.param]

    def tell(family):
        decoder = VideoSpecDecoder.from_pretrained(checkpoint(family), "none")
        assert load_video(path, **options).timestamps == times
        target, (frames,) = decoder._engine.target, decoder.chat(path, **options)._session.load()
        ids, inputs = target.template.opening(frames, "Why?", None)
        return times, target.tokenizer.decode(ids), inputs, target.layout(frames, "Why?", None)

    return tell


def test_smolvlm_reads_each_frames_time_and_the_length(told):
    times, text, _, _ = told("smolvlm")
    assert re.findall(r"Frame from (\d\d:\d\d)", text) == [f"{time // 60:02}:{time % 60:02}" for time in times]
    assert "from a 0:01:12 [H:MM:SS] video" in text


def test_qwen2_5_places_each_pair_by_its_time(told):
    times, _, inputs, layout = told("qwen2_5")
    seconds = 2 * (times[1] - times[0] if len(times) > 1 else 1)
    assert inputs["second_per_grid_ts"].tolist() == pytest.approx([seconds])
    starts = [int(layout.positions[0, layout.frames == pair][0]) for pair in range(-(-len(times) // 2))]
    assert [start - starts[0] for start in starts] == [2 * seconds * pair for pair in range(len(starts))]


def test_qwen3_reads_each_pairs_time(told):
    times, text, _, _ = told("qwen3")
    pairs = [times[first : first + 2] for first in range(0, len(times), 2)]
    assert re.findall(r"<([\d.]+) seconds>", text) == [f"{sum(pair) / len(pair):.1f}" for pair in pairs]
