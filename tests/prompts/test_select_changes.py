"""`select="changes"`: which frames the model gets, and that it is told their true times."""

import io
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parallelvlm import ParallelVLMError, Video, VideoSpecDecoder, load_video
from parallelvlm.cli import main
from parallelvlm.prompts import selection
from parallelvlm.prompts.by_changes import times_by_changes
from parallelvlm.video import VideoFile, changes
from parallelvlm.video.changes import Stretch

from support import slides, tiny
from support.serving import serving, video_part
from support.slides import FADE_SECONDS, FOOTAGE

TALK = {0: "Units\nand errors", 23: "The door code\nis 4729", 28: "The mean", 71: "The spread"}
SECONDS = 90
SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}
CHANGES = {"select": "changes", **SHORT}


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    return slides.write(tmp_path_factory.mktemp("talk") / "talk.mp4", slides.pictures(TALK, SECONDS, noise=1))


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


def slides_at(times):
    """The number of the slide that has settled at each time. It is None during a fade."""
    numbers = np.searchsorted(list(TALK), times, "right") - 1
    starts = np.array(list(TALK))[numbers]
    settled = (starts == 0) | (np.array(times) >= starts + FADE_SECONDS)
    return [number if is_settled else None for number, is_settled in zip(numbers.tolist(), settled, strict=True)]


def layout_of(decoder, video, **options):
    with decoder.stream(video, "Why?", **options, **CHANGES) as stream:
        return stream._call.request.layout


@pytest.mark.families("smolvlm", "llava", "qwen3")
def test_each_slide_gets_one_frame_and_the_answer_is_stocks_on_those_frames(decoder, stock, family, talk):
    answer, each = decoder.generate(talk, "Why?", num_frames=8, **CHANGES), 2 if family == "qwen3" else 1
    assert slides_at(answer.frame_times) == np.repeat(range(len(TALK)), each).tolist()
    every = load_video(talk, fps=slides.RATE)
    shown = Video(every.frames[np.searchsorted(every.timestamps, answer.frame_times)], answer.frame_times, SECONDS)
    assert answer.token_ids == stock.answer(shown, "Why?", **SHORT)


@pytest.mark.families("smolvlm", "qwen3")
def test_the_prompt_has_the_true_times(decoder, stock, family, talk):
    layout = layout_of(decoder, talk, num_frames=8)
    text, times = stock.tokenizer.decode(layout.ids), sorted(set(layout.frame_times))
    if family == "qwen3":
        assert re.findall(r"<([\d.]+) seconds>", text) == [f"{time:.1f}" for time in times]
    else:
        assert re.findall(r"from (\d\d:\d\d)", text) == [f"{int(time // 60):02}:{int(time % 60):02}" for time in times]


@pytest.mark.families("qwen2_5")
@pytest.mark.parametrize("options", [{}, {"num_frames": 8, "start": 10}, {"skip_static": True}])
def test_qwen2_5_has_each_pair_at_the_position_of_its_true_time(decoder, stock, talk, options):
    layout = layout_of(decoder, talk, max_pixels=64 * 36, **options)
    times, per_second = layout.frame_times[::2], stock.model.config.vision_config.tokens_per_second
    assert slides_at(times) == list(range(len(TALK)))
    first, last = layout.placeholders[[0, -1]].tolist()
    placed = [set(layout.positions[0, layout.frames == pair].tolist()) for pair in range(len(times))]
    for (position,), time in zip(placed, times, strict=True):
        assert position - first == pytest.approx(per_second * (time - options.get("start", 0)), abs=1)
    assert torch.all(layout.positions[:, last + 1] == layout.positions[:, : last + 1].max() + 1)


@pytest.mark.families("smolvlm", "qwen2_5")
def test_footage_that_changes_throughout_gives_the_answer_of_the_even_frames(decoder, tmp_path):
    path = slides.write(tmp_path / "a.mp4", slides.pictures({0: FOOTAGE}, 10, noise=0))
    even, selected = (decoder.generate(path, "Why?", max_pixels=64 * 36, **own) for own in (SHORT, CHANGES))
    assert (selected.frame_times, selected.token_ids) == (even.frame_times, even.token_ids)


@pytest.mark.families("smolvlm", "qwen3")
def test_a_budget_takes_fewer_of_the_slides(decoder, family, talk):
    whole = decoder.generate(talk, "Why?", num_frames=8, **CHANGES)
    budget = whole.stats.visual_tokens // 2 if family == "smolvlm" else 12
    fewer = decoder.generate(talk, "Why?", num_frames=8, max_visual_tokens=budget, **CHANGES)
    assert fewer.stats.visual_tokens <= budget
    assert set(fewer.frame_times) < set(whole.frame_times)


def test_frames_that_are_already_decoded_or_in_a_folder_are_selected_too(library, talk, tmp_path):
    video = load_video(talk, fps=1)
    for number, frame in enumerate(video.frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.bmp")
    np.save(array := io.BytesIO(), video.frames)
    for source in (
        video,
        list(video.frames),
        tmp_path,
        sorted(tmp_path.iterdir(), key=lambda path: int(path.stem)),
        array,
    ):
        assert slides_at(library.generate(source, "Why?", **CHANGES).frame_times) == [0, 1, 2, 3]
    assert slides_at(library.generate(video, "Why?", start=25, end=60, **CHANGES).frame_times) == [1, 2]
    assert library.generate(tmp_path / "0.bmp", "Why?", **CHANGES).frame_times == [0]


def test_a_scan_and_a_prefill_are_reused_only_for_the_same_file_frames_and_salt(smol, talk, tmp_path, monkeypatch):
    decoder, scans, find = VideoSpecDecoder.from_pretrained(smol, "none"), [], selection.find_stretches
    monkeypatch.setattr(selection, "find_stretches", lambda *given: scans.append(1) or find(*given))
    (path := tmp_path / "a.mp4").write_bytes(talk.read_bytes())

    def ask(**options):
        """Whether it scanned, and whether it reused a prefill."""
        scans.clear()
        reused = decoder.generate(path, "Why?", **CHANGES | {"num_frames": 4} | options).stats.reused_tokens
        return bool(scans), bool(reused)

    assert [ask(), ask()] == [(True, False), (False, True)]
    assert [ask(select="even"), ask(num_frames=2)] == [(False, False)] * 2
    assert [ask(cache_salt="mine"), ask(start=25)] == [(True, False)] * 2
    slides.write(path, slides.pictures({0: "Another talk"}, 10))
    assert ask() == (True, False)


def test_a_damaged_file_is_selected_from_what_decodes(library, tmp_path):
    path = slides.write(tmp_path / "a.avi", slides.pictures(TALK, SECONDS), codec="mjpeg", qmax="4")
    data = bytearray(path.read_bytes())
    for found in list(re.finditer(b"\xff\xd8\xff", data))[40 * slides.RATE : 50 * slides.RATE]:
        data[found.start() : found.start() + 1500] = bytes(1500)
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="damaged"):
        assert slides_at(library.generate(path, "Why?", **CHANGES).frame_times) == [0, 1, 2, 3]


def test_what_cannot_select_says_so(library, talk):
    with pytest.raises(ParallelVLMError, match="select must be one of even, changes"):
        library.generate(talk, "Why?", select="best")
    with pytest.raises(ParallelVLMError, match="only even frames"):
        library.generate(talk, "Why?", select="changes", reader="decord")
    with pytest.raises(ParallelVLMError, match="only even frames"):
        library.locate(talk, "it", select="changes")


def test_messages_a_chat_and_the_server_take_it(library, talk):
    wanted = library.generate(talk, "Why?", **CHANGES)
    parts = [{"type": "video", "video": talk, "select": "changes"}, {"type": "text", "text": "Why?"}]
    assert library.generate(messages=[{"role": "user", "content": parts}], **SHORT).token_ids == wanted.token_ids
    assert library.chat(talk, select="changes").ask("Why?", **SHORT).token_ids == wanted.token_ids
    with serving(library) as server:
        reply = server.create(video_part(talk), extra_body={"media_io_kwargs": {"video": {"select": "changes"}}})
    assert reply.usage.prompt_tokens == wanted.stats.prompt_tokens


def test_batch_takes_it(smol, talk, tmp_path):
    out = tmp_path / "out.jsonl"
    main(["batch", str(talk), "Why?", f"--out={out}", f"--model={smol}", "--select=changes", "--max-new-tokens=1"])
    assert slides_at(json.loads(out.read_text())["frame_times"]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {"select": "changes"}),
        ("--select even", {}),
        ("--num-frames 6", {"num_frames": 6}),
        ("--fps 0.05", {"fps": 0.05}),
        ("--num-frames 6 --select changes", {"num_frames": 6, "select": "changes"}),
        ("--start 20 --end 27", {"start": 20, "end": 27}),
    ],
)
def test_ask_selects_by_default_once_a_video_is_too_long(library, smol, talk, capsys, monkeypatch, flags, options):
    scans, scan = [], VideoFile.scan
    monkeypatch.setattr(VideoFile, "scan", lambda *given: scans.append(1) or scan(*given))
    monkeypatch.setattr("parallelvlm.console.head_start.LONG_SECONDS", np.inf)  # so that it scans in this process
    main(["ask", str(talk), "Why?", f"--model={smol}", "--json", "--max-new-tokens=4", *flags.split()])
    (out, err), passes = capsys.readouterr(), len(scans)
    wanted = tiny.load_plain(smol).generate(talk, "Why?", max_new_tokens=4, **options)
    assert len(scans) == 2 * passes  # so the command scanned once, though it looks before it loads the model
    assert [json.loads(out)[name] for name in ("frame_times", "token_ids")] == [wanted.frame_times, wanted.token_ids]
    said = f"saw {len(wanted.frame_times)} frames" + " (select changes)" * ("select" in options)
    assert said in err.splitlines()[-1].split(" | ")


def test_motion_gets_what_the_stills_leave_at_no_more_than_one_frame_a_second():
    stretches = [Stretch(0, 99, True), Stretch(100, 119, False), Stretch(120, 199, True), Stretch(200, 259, False)]
    for budget, counts in {3: [1, 0, 1, 1], 10: [1, 2, 1, 6], 500: [1, 20, 1, 60]}.items():
        times = times_by_changes(stretches, budget, 1, rate=1)
        assert np.histogram(times, [0, 100, 120, 200, 260])[0].tolist() == counts


def test_of_too_many_stills_the_finished_state_of_each_slide_is_kept():
    stretches = [Stretch(10 * at, 10 * at + 9, True, 0.1 if at % 5 == 4 else 0.002) for at in range(20)]
    assert times_by_changes(stretches, 4, 1, rate=1) == [41, 91, 141, 191]


@given(st.lists(st.tuples(st.integers(0, 90), st.booleans(), st.floats(0, 1)), min_size=1), st.integers(1, 40))
def test_the_budget_holds_and_no_pair_spans_two_stretches(parts, budget):
    stretches = [Stretch(100 * at, 100 * at + length, *rest) for at, (length, *rest) in enumerate(parts)]
    times = np.array(times_by_changes(stretches, budget, 2, rate=1))
    assert min(budget, len(stretches)) <= len(times) / 2 <= budget
    assert (times[::2] // 100 == times[1::2] // 100).all()


@pytest.mark.parametrize("is_broken", [False, True])
def test_ask_has_another_process_scan_and_does_so_itself_if_that_fails(smol, talk, monkeypatch, capsys, is_broken):
    scans, scan = [], changes._Scan.stretches
    monkeypatch.setattr(changes._Scan, "stretches", lambda own: scans.append(1) or scan(own))
    monkeypatch.setenv("PYTHONHASHSEED", "invalid" if is_broken else "0")
    assert main(["ask", str(talk), "Why?", f"--model={smol}", "--select=changes", "--max-new-tokens=1", "--json"]) == 0
    assert (slides_at(json.loads(capsys.readouterr().out)["frame_times"]), len(scans)) == ([0, 1, 2, 3], is_broken)
