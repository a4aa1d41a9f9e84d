"""The cues of a subtitle file or of a video's text track. FFmpeg parses both."""

import html
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.subtitles.subtitle import AssSubtitle

from parallelvlm.answer import Cue
from parallelvlm.errors import CONTROLS, OptionError, first_line, system_reason
from parallelvlm.system.text import decode_text
from parallelvlm.video.container import packets

MAX_BYTES = 1 << 26
SAVE_AS = "save the subtitles as SRT, WebVTT or ASS, in UTF-8"
TEXT_CODECS = {"srt", "subrip", "webvtt", "ass", "ssa", "mov_text", "text"}
OPENINGS = {"webvtt": r"\AWEBVTT", "ass": r"^\[(Script Info|Events)\]", "srt": r"^[\d:,. ]+-->"}  # by FFmpeg's names
# FFmpeg takes a line of times that it cannot read for text, or for the end of the file.
TIMES = {"srt": r"\d+:\d+:\d+[,.]\d{1,3}", "webvtt": r"(\d+:)?\d+:\d+\.\d{3}"}
MEANT_AS_TIMES = re.compile(r"\s*-?\d+:\d[\d:,. ]*[-–—]+ ?>")  # noqa: RUF001 - a word processor's dashes
NOT_SPOKEN = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")  # how WebVTT's other blocks begin
BARE_LESS_THAN = re.compile(r"<(?!/?\w[^<>\n]*>)")  # in WebVTT, FFmpeg would take the rest of the cue for a tag
ENTITY = re.compile(r"&#?\w+;")  # `html.unescape` also takes one with no semicolon, as in "?a=1&region=eu"
DRAWING = re.compile(r"\{[^{}]*\\p[1-9]")  # in ASS, what follows is a shape's coordinates
OVERRIDE = re.compile(r"\\([{}])|\{(?:\\[^{}]*)?\}")  # or an escaped brace
COMMENT = re.compile(r"(?<!\\)\{[^{}]*\}")  # in ASS, nothing between braces is shown
TERMINAL_CODE = re.compile(r"(\x1b\[|\x9b)[0-?]*[@-~]")  # such as a colour's
ADJOINING_SECONDS = 0.1


class Caption(NamedTuple):
    """A cue as it is shown."""

    start: float
    end: float
    lines: tuple[str, ...]


def plain_text(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    text = TERMINAL_CODE.sub("", text.replace("\ufeff", ""))
    return " ".join(CONTROLS.sub(" ", text).split())


def read_subtitle_file(path: Path) -> list[Cue]:
    """The content decides the format, and not the name."""
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size <= MAX_BYTES):
            raise OptionError(f"{path} is not a file of subtitles, or is over {MAX_BYTES >> 20} MB")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the subtitles {path}: {system_reason(error)}") from error
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", decode_text(data, path, SAVE_AS))]
    if not (text := "\n".join(lines).strip()):
        raise OptionError(f"{path} is empty")
    form = next((form for form, opening in OPENINGS.items() if re.search(opening, text, re.MULTILINE)), None)
    if not form:
        raise OptionError(f"{path} has no subtitles with times; {SAVE_AS}")
    _check_times(path, lines, form)
    if form == "webvtt":
        text = BARE_LESS_THAN.sub("&lt;", _one_block_per_cue(text))
    try:
        with av.open(io.BytesIO(f"{text}\n".encode()), "r", format=form) as container:
            cues = read_text_track(container, 0)
    except av.FFmpegError as error:
        raise OptionError(f"cannot read the subtitles {path}: {first_line(error)}") from error
    if not cues:
        raise OptionError(f"{path} has no subtitles with words")
    return cues


def _check_times(path: Path, lines: Sequence[str], form: str) -> None:
    if time := TIMES.get(form):
        readable = re.compile(rf"\s*{time}\s*-->\s*{time}(\s|$)")
        example = "00:01:02,500 --> 00:01:04,000".replace(",", "." if form == "webvtt" else ",")
        for number, line in enumerate(lines, 1):
            if MEANT_AS_TIMES.match(line) and not readable.match(line):
                raise OptionError(f"{path}, line {number}: the times {line.strip()!r:.60} are not like {example}")


def _one_block_per_cue(webvtt: str) -> str:
    """FFmpeg stops at an empty line within a cue's words, and misses a cue that has no empty line before it."""
    kept: list[str] = []
    for block in re.split(r"\n\s*\n", webvtt):
        lines = block.split("\n")
        if cues := list(dropwhile(lambda line: not MEANT_AS_TIMES.match(line), lines)):  # without the identifier
            kept += [f"\n{line}" if MEANT_AS_TIMES.match(line) else line for line in cues]
        elif kept and not NOT_SPOKEN.match(block):
            kept += lines
    return "\n".join(["WEBVTT", *kept])


def read_text_track(container: InputContainer, stream: int) -> list[Cue]:
    """A track's cues, in order of time, by the container's own clock."""
    captions = sorted(dict.fromkeys(_captions(container, stream)), key=lambda caption: caption.start)  # ASS has layers
    return [Cue(start, end, " ".join(lines)) for start, end, lines in _unrolled(captions)]


def _captions(container: InputContainer, stream: int) -> Iterator[Caption]:
    for packet in packets(container, container.streams[stream]):
        if not packet.size or packet.pts is None or not packet.time_base:
            continue
        start, seconds = (float(ticks * packet.time_base) for ticks in (packet.pts, max(packet.duration or 0, 0)))
        with suppress(av.FFmpegError):  # one that is damaged
            events = [each.ass.decode(errors="replace") for each in packet.decode() if isinstance(each, AssSubtitle)]
            if lines := tuple(line for event in events for line in _lines(event, packet.stream.codec_context.name)):
                yield Caption(start, round(start + seconds, 3), lines)


def _lines(event: str, codec: str) -> list[str]:
    """FFmpeg gives every format as an event of ASS. PyAV 15's own `dialogue` fails on any letter beyond ASCII."""
    if DRAWING.search(text := event.split(",", 8)[-1]):
        return []
    text = OVERRIDE.sub(r"\1", COMMENT.sub("", text) if codec in ("ass", "ssa") else text)
    text = ENTITY.sub(lambda entity: html.unescape(entity[0]), re.sub(r"\\[hn]", " ", text))
    lines = [line.replace("\u2060", "") for line in text.split(r"\N")]  # FFmpeg escapes a backslash with that
    return list(filter(None, map(plain_text, lines)))


def _repeated_lines(before: Caption, after: Caption) -> int:
    if after.start > before.end + ADJOINING_SECONDS:
        return 0
    counts = range(min(len(before.lines), len(after.lines)), 0, -1)
    return next((count for count in counts if before.lines[-count:] == after.lines[:count]), 0)


def _unrolled(captions: Sequence[Caption]) -> Sequence[Caption]:
    """In rolling captions, such as YouTube's, each begins with the lines that ended the one before."""
    repeats = [0, *(_repeated_lines(*pair) for pair in pairwise(captions))]
    if sum(map(bool, repeats)) <= len(captions) / 2:  # then they were really said twice
        return captions
    new = (caption._replace(lines=caption.lines[count:]) for caption, count in zip(captions, repeats, strict=True))
    return [caption for caption in new if caption.lines]
