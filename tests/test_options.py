"""An option is declared once, and its keyword, flag and server field follow. No test here lists the options."""

import argparse
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest

from parallelvlm import Chat, ParallelVLMError, VideoSpecDecoder, load_video
from parallelvlm.cli import parser
from parallelvlm.console.arguments import add_flags, chosen, flag
from parallelvlm.engine.core import Engine
from parallelvlm.locating.shapes import ShapeOptions
from parallelvlm.options import (
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    MemoryOptions,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
    WeightOptions,
)
from parallelvlm.options.declaring import declarations
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.options.tools import ToolOptions
from parallelvlm.prompts.session import VideoSession
from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.errors import ApiError

CONVERSATION = (FrameOptions, ScoringOptions, SpeechOptions, RedundancyOptions, PromptOptions)
ASKING = (*CONVERSATION, GenerationOptions)
GENERATING = (*ASKING, ToolOptions)
LOADING = (HubOptions, WeightOptions, DraftOptions)
CALLS = {
    VideoSpecDecoder.__init__: (DraftOptions, MemoryOptions),
    VideoSpecDecoder.from_pretrained: (*LOADING, MemoryOptions),
    VideoSpecDecoder.generate: GENERATING,
    VideoSpecDecoder.generate_batch: GENERATING,
    VideoSpecDecoder.stream: GENERATING,
    VideoSpecDecoder.chat: CONVERSATION,
    VideoSpecDecoder.locate: (FrameOptions, PromptOptions, ShapeOptions),
    VideoSpecDecoder.generate_from_inputs: (GenerationOptions,),
    VideoSpecDecoder.stream_from_inputs: (GenerationOptions,),
    Chat.ask: (GenerationOptions,),
    Chat.stream: (GenerationOptions,),
}
COMMANDS = {
    "ask": (*ASKING, *LOADING),
    "chat": (*ASKING, *LOADING),
    "locate clip.mp4 it": (FrameOptions, PromptOptions, HubOptions, WeightOptions),
    "batch clips Why? --out=out": (*ASKING, *LOADING, MemoryOptions),
    "eval rendered --out=out": (FrameOptions, SpeechOptions, RedundancyOptions, HubOptions, WeightOptions),
}


def example(kind, name):
    """A value that the option takes, other than its default, and the words that give it on a command line."""
    declared = declarations(kind)[name]
    if declared.kind.flag is None:
        return "text", None
    own = argparse.ArgumentParser(exit_on_error=False)
    add_flags(own, kind, only=[name])
    texts = declared.kind.flag.get("choices") or ("3", "0.5", "300", '{"type": "object"}', '{"3": 1}', '{"fps": 1}')
    for words in ([flag(name)], *([flag(name), text] for text in texts)):
        with suppress(argparse.ArgumentError, ParallelVLMError):
            if (value := getattr(chosen(own.parse_args(words), kind), name)) != declared.default:
                return value, words
    raise AssertionError(f"found no value for {name}")


def examples(*kinds):
    return [(kind, name, *example(kind, name)) for kind in kinds for name in declarations(kind)]


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__qualname__)
def test_a_signature_has_each_option_with_its_declared_type(call):
    hints = get_type_hints(call)
    (keywords,) = get_args(hints["options"])
    typed = hints | get_type_hints(keywords)
    declared = {name: each.annotation for kind in CALLS[call] for name, each in declarations(kind).items()}
    assert {name: typed.get(name) for name in declared} == declared
    assert set(get_type_hints(keywords)) - set(declared) <= {"video", "question", "messages", "on_progress"}


class Arrived(Exception):
    """Has the options that a call handed on."""


@pytest.mark.parametrize("method", ["generate", "generate_batch", "stream", "chat", "locate"])
def test_each_keyword_reaches_the_code_that_uses_it(library, clip, method, monkeypatch):
    def stop_at(kind):
        def session(self, engine, conversation, redundancy, prompt, options, *_):
            handed_on = {
                type(each): each for each in (conversation.videos[0][1], *conversation.speech, redundancy, options)
            }
            raise Arrived(conversation.selector.scoring if kind is ScoringOptions else handed_on[kind])

        def sampler(self, ids, options, calling):
            raise Arrived(options)

        return (Engine, "sampler", sampler) if kind is GenerationOptions else (VideoSession, "__init__", session)

    given = {"generate_batch": [[{"video": clip, "question": "Why?"}]], "chat": [clip]}.get(method, [clip, "Why?"])
    kinds = [kind for kind in CALLS[getattr(VideoSpecDecoder, method)] if kind in ASKING]
    for kind, name, value, _ in examples(*kinds):
        with monkeypatch.context() as patch, pytest.raises(Arrived) as arrived:
            patch.setattr(*stop_at(kind))
            getattr(library, method)(*given, **{name: value})
        assert getattr(arrived.value.args[0], name) == value


def test_an_unknown_keyword_is_refused_with_the_nearest_name(library, smol, clip):
    misspelt = {
        "num_frames": [
            lambda **given: library.generate(clip, "Why?", **given),
            lambda **given: library.generate_batch([{"video": clip, "question": "Why?", **given}]),
            lambda **given: library.stream(clip, "Why?", **given),
            lambda **given: library.chat(clip, **given),
            lambda **given: library.locate(clip, "it", **given),
        ],
        "max_pixels": [lambda **given: load_video(clip, **given)],
        "temperature": [
            lambda **given: library.chat(clip).ask("Why?", **given),
            lambda **given: library.generate_from_inputs({}, **given),
        ],
        "selector": [
            lambda **given: VideoSpecDecoder(None, None, **given),
            lambda **given: VideoSpecDecoder.from_pretrained(smol, **given),
            lambda **given: library.with_drafter("none", **given),
        ],
    }
    for name, calls in misspelt.items():
        for call in calls:
            with pytest.raises(ParallelVLMError, match=f"{name[:-1]} is not supported; did you mean {name}"):
                call(**{name[:-1]: 1})


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_sets_its_option(command):
    top = parser()
    for kind, name, value, words in examples(*COMMANDS[command]):
        if words:
            unchanged = chosen(top.parse_args(command.split()), kind)
            assert chosen(top.parse_args([*command.split(), *words]), kind) == replace(unchanged, **{name: value})


def test_the_server_takes_an_option_by_its_name_only_if_it_is_served():
    def parse(**body):
        return ChatRequest.parse(json.dumps({"messages": [{"role": "user", "content": "Why?"}], **body}).encode())

    def frames(**given):
        return parse(media_io_kwargs={"video": given}).media_io_kwargs.video.served(FrameOptions)

    for _, name, value, _ in examples(FrameOptions):
        if declarations(FrameOptions)[name].served:
            assert frames(**{name: value}) == {name: value}
        else:
            with pytest.raises(ApiError, match=f"{name} is not supported"):
                frames(**{name: value})
    for kind, name, value, _ in examples(PromptOptions, GenerationOptions):
        if declarations(kind)[name].served:
            request = parse(**{name: value})
            assert (request.served(PromptOptions) | request.generation(0, 16))[name] == value
    with pytest.raises(ApiError, match="num_frames must be a whole number from 1") as refused:
        frames(num_frames=0)
    assert refused.value.param == "media_io_kwargs.video.num_frames"


def test_numpys_numbers_become_pythons():
    options = GenerationOptions(max_new_tokens=np.int8(100), top_p=np.float32(0.5))
    assert (type(options.max_new_tokens), type(options.top_p)) == (int, float)


USER_CODE = """\
from parallelvlm import VideoSpecDecoder, load_video
decoder = VideoSpecDecoder.from_pretrained(selector="even", revision="main")
text: str = decoder.generate("clip.mp4", "Why?", num_frames=8, temperature=0.5, system="Be brief.").text
decoder.chat(load_video("clip.mp4", 4, start="1:30"), skip_static=True).ask(["Why?"], seed=1)[0]
decoder.generate("clip.mp4", "Why?", num_frames="8")  # wrong
decoder.stream("clip.mp4", "Why?", num_frame=8)  # wrong
decoder.chat("clip.mp4").ask("Why?", fps=1)  # wrong
decoder.locate("clip.mp4", "it", points=0.5)  # wrong
load_video("clip.mp4", max_visual_tokens=1)  # wrong
"""


def test_a_type_checker_sees_the_keywords(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    own_code_only = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    environment = os.environ | {"MYPYPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", *own_code_only, "user.py"]
    said = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(USER_CODE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^user\.py:(\d+): error", said, re.MULTILINE))) == wrong, said
