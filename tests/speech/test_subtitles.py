"""Subtitles as people have them give the cues of a clean file, or a message that names the cause."""

import html
import re
from fractions import Fraction

import av
import pytest
import torch
from av.stream import Disposition
from av.subtitles.subtitle import SubtitleSet

from parallelvlm import ParallelVLMError
from parallelvlm.answer import Cue
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.video.source import Source
from parallelvlm.video.subtitles import read_subtitle_file

from support.speaking import CUES, SRT, spoken_at, with_sidecar, write_video

VTT = """WEBVTT - a title
Language: en

STYLE
::cue { color: red }

NOTE nobody says this

intro
00:01.000 --> 00:02.500 align:start
<v Ann>The <c.loud>key</c> is
under the&nbsp;mat.

NOTE nor this

the-end
00:00:04.000 --> 00:00:05.000
Déjà vu, <i>café</i>!
"""
ASS = r"""[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:04.00,0:00:05.00,Default,,0,0,0,,Déjà vu,\hcafé!
Comment: 0,0:00:00.00,0:00:05.00,Default,,0,0,0,,nobody says this
Dialogue: 0,0:00:00.00,0:00:05.00,Default,,0,0,0,,{\pos(1,2)\p1}m 0 0 l 9 9{\p0}
Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\pos(1,2)\b1}The key{\b0} is\Nunder the mat.
Dialogue: 1,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\blur2}The key is\Nunder the mat.
"""
ROLLING = """WEBVTT
Kind: captions

00:00:00.000 --> 00:00:01.990 align:start position:0%
\x20
so<00:00:00.500><c> here</c><00:00:01.000><c> it</c>

00:00:01.990 --> 00:00:02.000 align:start position:0%
so here it
\x20

00:00:02.000 --> 00:00:03.990 align:start position:0%
so here it
is<00:00:02.500><c> at</c><00:00:03.000><c> last</c>

00:00:03.990 --> 00:00:04.000 align:start position:0%
is at last
\x20
"""
FILES = {
    "a mark": SRT.encode("utf-8-sig"),
    "utf-16": SRT.replace("\n", "\r\n").encode("utf-16"),
    "old mac lines": SRT.replace("\n", "\r").encode(),
    "doubled returns": SRT.replace("\n", "\r\r\n").encode(),
    "blank lines": f"\n\n{SRT}\n\n".replace("\n\n2", "\n\n\n2").encode(),
    "no numbers": SRT.replace("1\n0", "0").replace("2\n0", "0").encode(),
    "points": SRT.replace(",000", ".000").encode(),
    "tags": SRT.replace("The key", '{\\an8}<font color="red">The</font> <b>key</b>').encode(),
    "escapes": SRT.replace("under the", "under\x1b\x07the").encode(),
    "terminal colours": SRT.replace("key", "\x1b[1;32mk\x1b[0mey\x1b[K").encode(),
    "vtt": VTT.encode(),
    "vtt with an empty line in a cue": VTT.replace("is\nunder", "is\n\nunder").encode(),
    "vtt with spaces on its empty lines": VTT.replace("\n\n", "\n \n").encode(),
    "vtt with no empty lines": re.sub(r"(?s)\n\n(STYLE.*intro|NOTE nor.*the-end)", "", VTT).encode(),
    "ass": ASS.encode("utf-8-sig"),
}


def read(tmp_path, data):
    (tmp_path / "any.srt").write_bytes(data)
    return read_subtitle_file(tmp_path / "any.srt")


def transcript(path, transcript="subtitles", stretch=(0, 99), **options):
    return Transcriber(torch.device("cpu")).transcript(Source(path), SpeechOptions(transcript, **options), stretch)


def saying(text):
    return f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n"


@pytest.mark.parametrize("form", FILES)
def test_a_file_gives_the_cues_of_a_clean_one(tmp_path, form):
    assert read(tmp_path, FILES[form]) == CUES


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Déjà vu: le café était très près."), ("cp1251", "Привет, как твои дела сегодня вечером?")],
)
def test_a_legacy_encoding_is_read_with_a_warning(tmp_path, encoding, text):
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert read(tmp_path, saying(text).encode(encoding)) == [Cue(1, 2, text)]


def test_signs_that_are_not_markup_stay(tmp_path):
    text = "If 5 < 7, then {5, 7} & more, at /?a=1&region=eu."
    webvtt = "WEBVTT\n\n00:01.000 --> 00:02.000\n"
    for data in (saying(text), webvtt + html.escape(text), webvtt + text):
        assert read(tmp_path, data.encode()) == [Cue(1, 2, text)]


def test_rolling_captions_give_each_line_once_and_other_repeats_stay(tmp_path):
    assert read(tmp_path, ROLLING.encode()) == [Cue(0, 1.99, "so here it"), Cue(2, 3.99, "is at last")]
    twice = f"{SRT}\n3\n00:00:05,000 --> 00:00:06,000\n{CUES[1].text}\n"
    assert read(tmp_path, twice.encode()) == [*CUES, Cue(5, 6, CUES[1].text)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("Just some notes.", "no subtitles with times"),
        ("WEBVTT\n", "no subtitles with words"),
        ("\0\1\2", "not text in a known encoding"),
        (SRT.replace("00:00:04,000 -->", "00:00:04 -->"), "line 7: the times"),
        (SRT.replace("04,000 -->", "04,000 ->"), "line 7: the times"),
        (VTT.replace("04.000", "04,000"), "line 17: the times"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ParallelVLMError, match=cause):
        read(tmp_path, text.encode())


def test_sidecars_are_chosen_by_language(tmp_path):
    video = write_video(tmp_path / "a [1].b.mkv", [{"samples": spoken_at(), "language": "ger"}])
    for label in ("2", "de.forced", "en-US", "French.sdh", "mkv.deu"):
        (tmp_path / f"a [1].b.{label}.SRT").write_text(saying(label))
    chosen = {language: transcript(video, language=language) for language in (None, "en", "fra")}
    assert [each.cues[0].text for each in chosen.values()] == ["mkv.deu", "en-US", "French.sdh"]
    assert chosen["en"].origin == "a [1].b.en-US.SRT"
    assert "no subtitles in the language es" in transcript(video, language="Spanish").problem
    with pytest.raises(ParallelVLMError, match="language must be a code"):
        transcript(video, language="Elvish")


def test_a_whole_text_track_is_taken_and_a_bad_sidecar_is_passed_over(tmp_path):
    for name, text in {"forced": saying("A sign"), "whole": ASS, "dutch": saying("Hallo")}.items():
        (tmp_path / name).write_text(text, "utf-8")
    tracks = [
        {"file": tmp_path / "forced", "disposition": Disposition.forced | Disposition.default},
        {"file": tmp_path / "forced", "title": "Signs & Songs"},
        {"file": tmp_path / "dutch", "language": "dut"},
        {"file": tmp_path / "whole", "language": "eng"},
    ]
    video = write_video(tmp_path / "a.mkv", subtitles=tracks)
    assert transcript(video).cues == CUES
    assert transcript(video, language="nl").cues == [Cue(1, 2, "Hallo")]
    (tmp_path / "a.srt").write_text("<html>Not found</html>")
    with pytest.warns(UserWarning, match="a.srt has no subtitles with times"):
        assert transcript(video).cues == CUES
    with pytest.raises(ParallelVLMError, match="has no subtitles with times"):
        transcript(video, tmp_path / "a.srt")


@pytest.mark.skipif(not hasattr(SubtitleSet, "create"), reason="this PyAV cannot write the file")
def test_mp4s_own_subtitles_are_read(tmp_path):
    with av.open(write_video(tmp_path / "a.mp4")) as plain, av.open(tmp_path / "b.mp4", "w") as out:
        video, text = out.add_stream_from_template(plain.streams[0]), out.add_stream("mov_text")
        text.codec_context.subtitle_header = b"[Script Info]\nScriptType: v4.00+\n"
        for packet in filter(lambda packet: packet.size, plain.demux()):
            packet.stream = video
            out.mux(packet)
        for start, end, words in CUES:
            packet = av.Packet(len(words.encode()).to_bytes(2, "big") + words.encode())
            packet.stream, packet.time_base = text, Fraction(1, 10)
            packet.pts, packet.dts, packet.duration = round(10 * start), round(10 * start), round(10 * (end - start))
            out.mux(packet)
    assert transcript(tmp_path / "b.mp4").cues == CUES


def test_a_drones_telemetry_is_not_speech(tmp_path):
    line = "FrameCnt: {0}, 2024-05-01 10:00:0{0},123 [iso : 100] [latitude: 47.376888] [longitude: 8.541694]"
    text = "".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{line.format(n)}\n\n" for n in range(1, 6))
    found = transcript(with_sidecar(tmp_path / "DJI_0001.mp4", text), "auto")
    assert (list(found), found.problem) == ([], None)


def test_times_are_from_the_first_frame_and_within_the_stretch(tmp_path):
    early = [{"samples": spoken_at()}]
    video = with_sidecar(tmp_path / "a.mkv", sounds=early, first_frame=2)
    inside = write_video(tmp_path / "b.mkv", early, [{"file": tmp_path / "a.srt"}], first_frame=2)
    for path in (video, inside):
        times = [time for cue in transcript(path) for time in cue[:2]]
        assert times == pytest.approx([0, 0.5, 2, 3], abs=0.1)
    assert [cue.text for cue in transcript(video, stretch=(1, 2.5))] == [CUES[1].text]
