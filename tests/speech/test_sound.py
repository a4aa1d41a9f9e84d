"""Speech is found at its time in any sound, and Whisper gets nothing else."""

import io

import numpy as np
import pytest
import torch
import transformers as hf
from av.stream import Disposition

from parallelvlm import Cancelled, ParallelVLMError
from parallelvlm.answer import Cue
from parallelvlm.models.hub import Repository
from parallelvlm.options import HubOptions
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.speech.voice import Window
from parallelvlm.speech.whisper import Whisper, as_spoken
from parallelvlm.video.sound import RATE, Sound
from parallelvlm.video.source import Source

from support.speaking import fake_whisper, music, save_whisper, spoken_at, voice, write_video

CPU, AUTO = torch.device("cpu"), SpeechOptions("auto")


@pytest.fixture
def loaded(monkeypatch):
    return fake_whisper(monkeypatch)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("talk") / "a.mp4", [{"samples": spoken_at(2, 8)}])


def starts(video, options=AUTO, *more):
    found = Transcriber(CPU).transcript(Source(video), options, *more)
    assert not found.problem
    return pytest.approx([cue.start for cue in found], abs=0.4)


@pytest.mark.parametrize("form", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(("sound_start", "first_frame", "time"), [(0, 0, 5), (3, 0, 8), (0, 2, 3), (60, 60, 5)])
def test_times_follow_the_frames(tmp_path, loaded, form, sound_start, first_frame, time):
    sound = {"samples": spoken_at(5), "start": sound_start}
    assert starts(write_video(tmp_path / f"a.{form}", [sound], first_frame=first_frame)) == [time]


@pytest.mark.parametrize(
    ("form", "codec", "layout"),
    [
        ("mkv", "pcm_s16le", "stereo"),
        ("mov", "pcm_s16le", "stereo"),
        ("mkv", "ac3", "5.1(side)"),
        ("mkv", "libopus", "mono"),
    ],
)
def test_any_rate_and_channels_are_heard(tmp_path, loaded, form, codec, layout):
    assert starts(write_video(tmp_path / f"a.{form}", [{"samples": spoken_at(5)}], codec=codec, layout=layout)) == [5]


def test_joined_recordings_continue_the_timeline(tmp_path, loaded):
    part = write_video(tmp_path / "a.ts", [{"samples": spoken_at(5)}]).read_bytes()
    assert starts(io.BytesIO(2 * part)) == [5, 17]


def test_only_the_stretch_is_heard(talk, loaded):
    assert starts(talk, AUTO, (6, 12)) == [8]
    assert starts(talk, AUTO, (0, 6)) == [2]
    assert all(len(window.sound.samples) < 4 * RATE for model in loaded for window in model.windows)


def test_speech_across_blocks_is_heard_once_and_whole(tmp_path, loaded, monkeypatch):
    monkeypatch.setattr("parallelvlm.video.sound.BLOCK_SECONDS", 20)
    times = [1, 19, 29, 39, 75]
    assert starts(write_video(tmp_path / "a.mkv", [{"samples": spoken_at(*times, seconds=80)}], seconds=80)) == times
    assert [len(window.utterances) for window in loaded[0].windows] == [2, 2, 1]


@pytest.mark.parametrize("kind", ["none", "silence", "music", "noise"])
def test_without_speech_no_model_is_loaded(tmp_path, loaded, kind):
    noise = np.random.default_rng(0).normal(0, 0.1, 12 * RATE).astype(np.float32)
    samples = {"silence": spoken_at(), "music": music(), "noise": noise}.get(kind)
    assert starts(write_video(tmp_path / "a.mp4", [] if samples is None else [{"samples": samples}])) == []
    assert not loaded


def test_of_several_tracks_the_main_one_with_speech_is_heard(tmp_path, loaded):
    tracks = [
        {"samples": spoken_at(1), "disposition": Disposition.comment},
        {"samples": spoken_at(3), "language": "fre"},
        {"samples": spoken_at(5), "language": "eng", "disposition": Disposition.default},
    ]
    video = write_video(tmp_path / "a.mkv", tracks)
    assert starts(video) == [5]
    assert starts(video, SpeechOptions("auto", "fr")) == [3]
    assert starts(write_video(tmp_path / "b.mkv", [{"samples": music()}, {"samples": spoken_at(7)}])) == [7]


@pytest.mark.filterwarnings("ignore:the sound of")
def test_speech_after_damage_keeps_its_time(tmp_path, loaded):
    data = bytearray(write_video(tmp_path / "a.ts", [{"samples": spoken_at(8) + music() / 20}]).read_bytes())
    hole = slice(len(data) // 4, len(data) // 2)
    data[hole] = np.random.default_rng(0).bytes(hole.stop - hole.start)
    assert starts(io.BytesIO(data)) == [8]


def test_a_transcript_is_remembered_until_the_file_changes(tmp_path, loaded):
    video, transcriber = write_video(tmp_path / "a.mp4", [{"samples": spoken_at(2, 8)}]), Transcriber(CPU)
    whole = transcriber.transcript(Source(video), AUTO)
    assert transcriber.transcript(Source(video), AUTO, (6, 12)).cues == whole.cues[1:]
    assert len(loaded[0].windows) == 1
    transcriber.transcript(Source(video), AUTO, salt="another's")
    assert len(loaded[0].windows) == 2
    write_video(video, [{"samples": spoken_at(5)}])
    assert len(transcriber.transcript(Source(video), AUTO).cues) == len(loaded) == 1
    assert list(tmp_path.iterdir()) == [video]


def test_progress_can_cancel_and_a_limit_refuses(talk, loaded):
    with pytest.raises(Cancelled):
        starts(talk, AUTO, (0, 12), lambda progress: progress.stage != "speech")
    with pytest.raises(ParallelVLMError, match="limit of 10 s"):
        Transcriber(CPU).limited(bool, max_seconds=10).transcript(Source(talk), AUTO)
    assert not loaded


def test_offline_there_is_a_reason_unless_a_model_was_named(talk, tmp_path, smol):
    offline = Transcriber(CPU, HubOptions(cache_dir=tmp_path, local_files_only=True))
    found = offline.transcript(Source(talk), AUTO)
    assert not found.cues
    assert "no speech model" in found.problem
    for model, cause in (("nobody/whisper", "unknown model"), (smol, "must be a Whisper model")):
        with pytest.raises(ParallelVLMError, match=cause):
            offline.transcript(Source(talk), SpeechOptions("auto", speech_model=model))


def test_whisper_on_the_kernels_writes_what_transformers_does(tmp_path):
    folder, window = save_whisper(tmp_path), Window(Sound(100, np.resize(voice(), 25 * RATE)), [(100, 125)])
    whisper, processor = Whisper(Repository.of(folder), CPU), hf.WhisperProcessor.from_pretrained(folder)
    inputs = processor(window.sound.samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    stock = hf.WhisperForConditionalGeneration.from_pretrained(folder)
    ids = stock.generate(**inputs, language="de", task="transcribe", return_timestamps=True, max_length=16)
    cues = list(whisper.transcribe([window], whisper.language_token("de", [window])))
    assert [cue.text for cue in cues] == [processor.decode(ids[0], skip_special_tokens=True).strip()]
    assert whisper.language_token(None, [window]) in ("<|en|>", "<|de|>")
    with pytest.raises(ParallelVLMError, match="does not know the language fr"):
        whisper.language_token("fr", [window])


def test_words_where_nobody_speaks_and_loops_are_dropped():
    window = Window(Sound(0, np.zeros(1)), [(0, 2), (10, 12)])
    assert as_spoken(Cue(1.9, 14, "Late."), window) == Cue(10, 12, "Late.")
    for invented in (Cue(3, 9, "Thank you."), Cue(0, 2, "so and " * 30), Cue(0, 2, "...")):
        assert as_spoken(invented, window) is None


@pytest.mark.real_model
def test_whisper_tiny_hears_the_words(tmp_path):
    video = write_video(tmp_path / "a.mp4", [{"samples": spoken_at(5) + music() / 10}])
    (cue,) = Transcriber(CPU).transcript(Source(video), SpeechOptions("auto", speech_model="openai/whisper-tiny"))
    assert "bicycle is behind the garden wall" in cue.text.lower()
    assert (cue.start, cue.end) == pytest.approx((5, 7.5), abs=0.6)
