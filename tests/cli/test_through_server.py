"""`ask --server` and `chat --server`, against the same commands with no server."""

import io
import json
import re
import shutil
import socket
import subprocess
import sys

import pytest

from parallelvlm import VideoSpecDecoder
from parallelvlm.cli import main

from support import tiny
from support.serving import serving

SHORT = ["--max-new-tokens=12"]
TIMES = re.compile(r"[\d.]+ (s|tokens/s)\b")
SUBTITLES = "1\n00:00:01,000 --> 00:00:02,000\nThe code is 4711.\n"


def load(folder):
    return VideoSpecDecoder.from_pretrained(folder, "none", device="cpu")


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def same(run):
    """Runs a command both ways, and returns what it printed."""

    def without_times(status, out, err):
        if out.startswith('{"text"'):
            out = [json.loads(line) for line in out.splitlines()]
            for each in out:
                each["stats"] = {
                    name: each["stats"][name] for name in ("prompt_tokens", "visual_tokens", "seed", "lossy")
                }
        return status, out, [TIMES.sub("", line) for line in err.split("\n") if not line.startswith("encoding")]

    def same(folder, *words, **stdin):
        local = without_times(*run(*words, f"--model={folder}", "--device=cpu", "--drafter=none", **stdin))
        with serving(load(folder)) as server:
            assert without_times(*run(*words, f"--server={server.url}", **stdin)) == local
        return local

    return same


@pytest.mark.parametrize(
    "flags",
    [
        [],
        [
            "--json",
            "--logprobs=0",
            "--do-sample",
            "--seed=3",
            "--presence-penalty=1",
            "--system=Be brief.",
            "--stop-strings=e",
        ],
        ["--num-frames=3", "--start=0:02", "--max-pixels=2000", "--choices=yes,no", "--skip-static"],
        ["--json", '--json-schema={"enum": [[7]]}', "--max-visual-tokens=40", "--transcript=none"],
    ],
)
def test_ask_prints_what_it_does_with_no_server(same, smol, clip, flags):
    status, out, err = same(smol, "ask", clip, "Why?", *SHORT, *flags)
    assert status == 0 and out and "saw" in err[-2]


def test_reasoning_a_pipe_the_sample_and_an_error(same, checkpoint, smol, clip, tmp_path):
    assert len(same(checkpoint("qwen3_5_moe"), "ask", "-", "Why?", *SHORT, stdin=clip.read_bytes())[2]) > 3
    assert "No video given" in same(smol, "ask", *SHORT)[2][0]
    (junk := tmp_path / "junk.mp4").write_text("no video")
    for wrong in ([junk], [tmp_path / "absent.mp4"], [tmp_path], [clip, "--start=99"]):
        assert same(smol, "ask", *wrong)[0] == 2


def test_the_defaults_for_frames_and_speech_are_the_commands(same, checkpoint, smol, clip, tmp_path):
    from parallelvlm.video.render import write_clip

    with (slides := tmp_path / "slides.mp4").open("wb") as file:
        write_clip(file, [picture for picture in tiny.pictures(1, 3) for _ in range(20)], 1)
    assert "(select changes)" in same(smol, "ask", slides, *SHORT)[2][-2]
    shutil.copy(clip, talk := tmp_path / "talk [1].mp4")
    talk.with_suffix(".en.srt").write_text(SUBTITLES)
    assert "heard 1 line (talk [1].en.srt)" in same(smol, "ask", talk, *SHORT)[2][-2]
    assert same(smol, "ask", clip, "--json", f"--transcript={talk.with_suffix('.en.srt')}", *SHORT)[1][0]["transcript"]
    assert any(
        line.startswith("warning: the model's context")
        for line in same(smol, "ask", clip, "--max-new-tokens=4000", "--choices=a")[2]
    )


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5_moe"])
def test_chat_keeps_the_tokens_of_its_turns(same, checkpoint, family, clip):
    _, answers, _ = same(checkpoint(family), "chat", clip, "--json", *SHORT, stdin=b"Why?\n\nAnd?\nSo?\n")
    assert len(answers) == 3


def test_the_video_is_sent_and_encoded_once_until_it_changes(run, smol, clip, other_clip, tmp_path, monkeypatch):
    from parallelvlm.console.upload import Upload

    sent, data_url = [], Upload.data_url
    monkeypatch.setattr(Upload, "data_url", lambda upload: sent.append(1) or data_url(upload))
    with serving(load(smol), api_keys=("other", "key")) as server:
        monkeypatch.setenv("PARALLELVLM_SERVER", f"{server.url}/v1/")
        assert "set PARALLELVLM_API_KEY" in run("ask", clip)[2]
        monkeypatch.setenv("PARALLELVLM_API_KEY", "key")
        encoded = []
        for source, question in ((clip, "Why?"), (None, "And?"), (other_clip, "And?")):
            source and shutil.copy(source, tmp_path / "a.mp4")
            encoded.append(
                json.loads(run("ask", tmp_path / "a.mp4", question, "--json", *SHORT)[1])["stats"]["encoded_frames"]
            )
    assert (encoded, len(sent)) == ([8, 0, 8], 2)


def test_a_video_that_is_too_large_to_send(run, smol, clip):
    with serving(load(smol), max_body_mb=0.002) as server:
        status, _, err = run("ask", clip, f"--server={server.url}")
        assert status == 2 and "--max-body-mb" in err and "--allowed-local-media-path" in err
    with serving(load(smol), max_body_mb=0.002, allowed_local_media_path=clip.parent) as server:
        assert run("ask", clip, f"--server={server.url}", *SHORT)[0] == 0


def test_what_is_the_servers_to_choose_and_a_server_that_is_not_there(run, smol, clip):
    with serving(load(smol)) as server:
        for flag, problem in (
            ("--precision=fast", "--precision is not for a client"),
            ("--model=other", "has the model tiny"),
        ):
            assert problem in run("ask", clip, f"--server={server.url}", flag)[2]
        assert "is it `parallelvlm serve`" in run("ask", clip, f"--server={server.url}/else")[2]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "connection refused" in run("ask", clip, f"--server=127.0.0.1:{closed.getsockname()[1]}")[2]
    assert "takes an address" in run("ask", clip, "--server=ftp://127.0.0.1")[2]


def test_it_imports_neither_pytorch_nor_transformers(smol, clip, tmp_path):
    shutil.copy(clip, talk := tmp_path / "talk.mp4")
    talk.with_suffix(".srt").write_text(SUBTITLES)
    script = "import sys; from parallelvlm.cli import main; assert main() == 0; print(*sys.modules, file=sys.stderr)"
    with serving(load(smol)) as server:
        for command in ("ask", "chat"):
            words = [sys.executable, "-c", script, command, str(talk), f"--server={server.url}", *SHORT]
            said = subprocess.run(words, input="Why?", capture_output=True, text=True, check=True).stderr
            assert "heard 1 line" in said and not {"torch", "transformers"} & set(said.split())
