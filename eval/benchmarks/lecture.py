"""The defaults of `ask` beside the model's own frames, on a rendered lecture with a slide that shows for 5 s."""

import argparse
import heapq
import re
from pathlib import Path
from typing import Any, NamedTuple

import av

from parallelvlm import Answer, VideoSpecDecoder
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note
from parallelvlm.decoder import chooser_of
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks import lecture_video
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.options import FrameOptions
from parallelvlm.system.storage import replacing, write_text
from parallelvlm.video.container import open_container
from parallelvlm.video.render import sample_clip
from parallelvlm.video.source import Source


class Question(NamedTuple):
    source: str
    text: str
    right: str  # a pattern of whole words that a right answer has


QUESTIONS = (
    Question("a slide of 5 s", "What is the door code?", "4729"),
    Question("a slide of 2 min", "Which animal is the test subject?", "penguin"),
    Question("speech", "To which day has the final exam been moved?", "thursday"),
    Question("speech", "What was the name of the goat?", "oliver"),
    Question("speech", "How much did the first prototype cost?", "900|nine hundred"),
    Question("speech", "Where does the field trip go this year?", "portugal"),
)


def _with_sound(pictures: Path, sound: Source, out: Path) -> None:
    """Neither is encoded again."""
    with open_container(sound) as heard, av.open(str(pictures)) as seen:
        if not heard.streams.audio:
            raise OptionError(f"{sound.name} has no sound")
        with replacing(out) as unfinished, av.open(str(unfinished), "w", format="matroska") as both:
            streams: list[Any] = [seen.streams.video[0], heard.streams.audio[0]]
            copies = {stream.type: both.add_stream_from_template(stream) for stream in streams}
            packets = [(packet for packet in own.container.demux(own) if packet.size) for own in streams]
            for packet in heapq.merge(*packets, key=lambda packet: packet.dts * packet.time_base):
                packet.stream = copies[packet.stream.type]
                both.mux(packet)


def _answers(decoder: VideoSpecDecoder, video: Path, as_ask: bool, max_new_tokens: int) -> list[Answer]:
    """The first pays for the scan, the speech and the frames. The others reuse them."""
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": False}
    if as_ask:
        options["select"] = chooser_of(decoder).with_default_selection(video, FrameOptions()).select
        options["transcript"] = "auto"
    return [decoder.generate(video, question.text, **options) for question in QUESTIONS]


def _verdict(question: Question, answer: Answer) -> str:
    return "right" if re.search(rf"\b({question.right})\b(?!,\d)", answer.text, re.IGNORECASE) else "wrong"


def run(arguments: argparse.Namespace) -> Report:
    sound = arguments.sound and Source(arguments.sound)
    shared.make_folder(folder := arguments.folder)
    if not (video := folder / "lecture.mp4").exists():
        note(f"rendering {video}")
        lecture_video.render(video, lecture_video.SLIDES, lecture_video.SECONDS)
    if not (subtitles := video.with_suffix(".srt")).exists():
        write_text(subtitles, lecture_video.subtitles())
    ways = {"the model's own frames": (video, False), "ask, with subtitles": (video, True)}
    if sound:
        _with_sound(video, sound, spoken := folder / "spoken.mkv")
        ways["ask, with sound alone"] = (spoken, True)

    loaded = shared.load_decoder(arguments, shared.open_checkpoint(arguments))
    loaded.generate(sample_clip(), "What is this?", num_frames=1, max_new_tokens=4)  # warms up
    results = {}
    for name, way in ways.items():
        note(f"asking: {name}")
        decoder = loaded.with_drafter("auto")  # it has a cache of its own
        results[name] = _answers(decoder, *way, arguments.max_new_tokens)
        note(*(f"  {answer.text.strip()}" for answer in results[name]))

    firsts = [answers[0] for answers in results.values()]
    rows: list[list[object]] = [
        [f"{question.text} ({question.source})", *(_verdict(question, answers[at]) for answers in results.values())]
        for at, question in enumerate(QUESTIONS)
    ]
    rows += [
        ["frames", *(len(set(answer.frame_times)) for answer in firsts)],
        ["prompt tokens", *(answer.stats.prompt_tokens for answer in firsts)],
        ["first question: first token, s", *(f"{answer.stats.first_token_seconds:.1f}" for answer in firsts)],
        ["first question: in all, s", *(f"{answer.stats.total_seconds:.1f}" for answer in firsts)],
        ["all questions, s", *(f"{sum(each.stats.total_seconds for each in own):.1f}" for own in results.values())],
    ]
    return Report(loaded.device, [Table.of(["", *results], rows)])
