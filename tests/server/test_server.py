"""The real `openai` client against a running server, with the library as the reference."""

import io
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallelvlm import VideoSpecDecoder
from parallelvlm.server.choice import Choice
from parallelvlm.stream import Update
from parallelvlm.video import VideoFile

from support import tiny
from support.serving import Running, asking, data_url, serving, video_part, wait_until


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


@pytest.fixture
def server(library):
    with serving(library.with_drafter("self", keep_ratio=1)) as running:
        yield running


def text_of(chunks, index=0):
    return "".join(own.delta.content for chunk in chunks for own in chunk.choices if own.index == index)


def test_a_plain_and_a_streamed_answer_are_the_librarys(server, library, clip):
    wanted = library.generate(clip, "Why?", max_new_tokens=12)
    whole = server.create(video_part(clip))
    [choice], usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (wanted.text, "length", None)
    assert (usage.prompt_tokens, usage.completion_tokens) == (wanted.stats.prompt_tokens, 12)
    assert (whole.model, whole.object, usage.prompt_tokens_details.cached_tokens) == ("tiny", "chat.completion", 0)

    *chunks, last = server.create(video_part(clip), stream=True, stream_options={"include_usage": True})
    first = chunks[0].choices[0].delta
    assert (text_of(chunks), first.role, bool(first.content)) == (wanted.text, "assistant", True)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens, len({chunk.id for chunk in chunks})) == ([], usage.total_tokens, 1)
    assert server.post(stream=True).text.endswith("\n\ndata: [DONE]\n\n")


def test_eight_clients_at_once_share_passes(server, library, tmp_path, monkeypatch):
    clips = [tiny.save_clip(tmp_path / f"{seed}.mp4", seed, count=2) for seed in range(8)]
    wanted = [library.generate(each, "Why?", max_new_tokens=150, ignore_eos=True).text for each in clips]
    stack, sizes = library._engine.target.stack, []
    step = stack.step
    monkeypatch.setattr(stack, "step", lambda *given: sizes.append(len(given[1])) or step(*given))

    def ask(number):
        options = {"max_tokens": 150, "stream": bool(number % 2), "extra_body": {"ignore_eos": True}}
        reply = server.create(video_part(clips[number]), **options)
        return text_of(reply) if number % 2 else reply.choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == wanted
    assert len(set(wanted)) == 8 and max(sizes) > 1


class Caption(pydantic.BaseModel):
    colour: Literal["red", "green"]
    rolls: bool


def test_structured_output(server, library, clip):
    messages, completions = asking(video_part(clip)), server.openai.chat.completions
    message = completions.parse(model="tiny", messages=messages, response_format=Caption).choices[0].message
    wanted = library.generate(clip, "Why?", json_schema=Caption)
    assert (message.content, message.parsed) == (wanted.text, wanted.parsed)
    with completions.stream(model="tiny", messages=messages, response_format=Caption) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == wanted.parsed
    assert server.create(messages=[*messages, message, *asking()]).choices[0].message.content
    assert server.create(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")

    [choice] = server.post(video_part(clip), structured_outputs={"choice": ["yes", "no"]}, max_tokens=9).json()[
        "choices"
    ]
    wanted = library.generate(clip, "Why?", choices=["yes", "no"])
    assert (choice["message"]["content"], choice["probabilities"]) == (wanted.text, pytest.approx(wanted.probabilities))


def test_sampling_options_seed_and_n(server, library, clip):
    rules, extra = {"temperature": 0.8, "top_p": 0.9}, {"top_k": 7, "repetition_penalty": 1.2}
    wanted = [
        library.generate(clip, "Why?", max_new_tokens=12, do_sample=True, seed=seed, **rules, **extra)
        for seed in (5, 6, 7)
    ]
    whole = server.create(video_part(clip), n=3, seed=5, extra_body=extra, **rules)
    chunks = list(server.create(video_part(clip), n=3, seed=5, extra_body=extra, stream=True, **rules))
    texts = [answer.text for answer in wanted]
    assert [own.message.content for own in whole.choices] == [text_of(chunks, at) for at in range(3)] == texts
    counts = (wanted[0].stats.prompt_tokens, sum(answer.stats.new_tokens for answer in wanted))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, len(set(texts))) == (*counts, 3)


def test_logprobs(server, library, clip):
    wanted = library.generate(clip, "Why?", max_new_tokens=12, logprobs=2)
    options = {"logprobs": True, "top_logprobs": 2}
    whole = server.create(video_part(clip), **options).choices[0].logprobs.content
    chunks = server.create(video_part(clip), stream=True, **options)
    for content in (whole, [own for chunk in chunks for own in chunk.choices[0].logprobs.content]):
        assert b"".join(bytes(own.bytes) for own in content).decode(errors="replace") == wanted.text
        given = [[own.logprob, *(top.logprob for top in own.top_logprobs)] for own in content]
        for values, own in zip(given, wanted.logprobs, strict=True):
            assert values == pytest.approx([own.logprob, *(value for _, value in own.top)], abs=1e-3)


def test_a_stop_string_is_left_out(server, library, clip):
    text = library.generate(clip, "Why?", max_new_tokens=60).text
    stop = re.search(r"[ -~]{3}", text[10:])[0]
    wanted = library.generate(clip, "Why?", max_new_tokens=60, stop_strings=stop)
    whole = server.create(video_part(clip), max_tokens=60, stop=["never said", stop], logprobs=True)
    [choice], chunks = whole.choices, server.create(video_part(clip), max_tokens=60, stop=stop, stream=True)
    assert choice.message.content == text_of(chunks) == text[: text.index(stop)]
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("stop", len(wanted.token_ids))
    assert (
        b"".join(bytes(own.bytes) for own in choice.logprobs.content).decode(errors="replace")
        == text[: text.index(stop)]
    )


@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1), st.lists(st.text("ab", min_size=1), max_size=3))
def test_it_does_not_matter_how_the_text_was_cut(pieces, stops):
    text, deltas = "".join(pieces), []
    answer, written = (
        SimpleNamespace(finish_reason="length", tool_calls=[]),
        SimpleNamespace(reasoning_tokens=0, skipped=0, call_places=[]),
    )
    stream = SimpleNamespace(token_ids=[], tool_calls=[], close=bool, answer=answer, written=written)
    choice = Choice(0, stops, SimpleNamespace(decode=lambda ids, **_: "".join(ids)), deltas.append)
    for count, piece in enumerate(pieces, 1):
        stream.token_ids = [*stream.token_ids, *piece]
        if not choice(Update(stream, piece, count == len(pieces))):
            break
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    tokens, length = min(ends, default=(len(text), len(text)))
    assert ("".join(delta.text for delta in deltas), deltas[-1].tokens) == (text[:length], tokens)
    assert deltas[-1].finish_reason == ("stop" if ends else "length")


def jpeg(picture):
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def test_frame_options_images_and_lists_of_frames(server, library, clip):
    def same(parts, messages=None, frames=None):
        body = {"media_io_kwargs": {"video": frames or {}}}
        wanted = library.generate(messages=asking(*(messages or parts)), max_new_tokens=12, **frames or {})
        reply = server.create(*parts, extra_body=body)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            wanted.text,
            wanted.stats.prompt_tokens,
        )

    same([])
    for frames in ({"num_frames": 3}, {"fps": 0.5, "start": "0:02", "end": 9, "max_pixels": 2000}):
        same([{"type": "text", "text": "Look."}, video_part(clip)], frames=frames)
    files = list(map(jpeg, tiny.pictures(1, 10)))
    images = [{"type": "image_url", "image_url": {"url": data_url(file, "image/jpeg")}} for file in files[:2]]
    same([*images, video_part(clip)])
    listed = video_part("data:video/jpeg;base64," + ",".join(data_url(file).split(",")[1] for file in files))
    same([listed], [{"type": "video", "video": files}])
    same([listed], [{"type": "video", "video": files}], {"num_frames": 3})


def test_a_conversation_that_is_sent_again_gets_its_prefix(server, library, clip):
    messages = [{"role": "system", "content": "Be brief."}, *asking(video_part(clip))]
    first = server.create(messages=messages)
    messages += [first.choices[0].message.model_dump(), *asking(question="And?")]
    second = server.create(messages=messages)
    assert second.choices[0].message.content == library.generate(messages=messages, max_new_tokens=12).text
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.prompt_tokens - 1

    prompts = first.usage.prompt_tokens + second.usage.prompt_tokens
    totals = {"prompt_tokens": prompts, "cached_prompt_tokens": cached, "generated_tokens": 24, "encoded_frames": 8}
    assert {name: server.metric(f"{name}_total") for name in totals} == totals
    assert 0 < server.metric("accepted_tokens_total") <= server.metric("drafted_tokens_total")
    assert server.metric("requests_total", status="200") == server.metric("request_latency_seconds_count") == 2


def test_an_upload_is_decoded_once_for_all_its_answers_and_turns(server, tmp_path, monkeypatch):
    reads, read = [], VideoFile.read
    monkeypatch.setattr(VideoFile, "read", lambda *given: reads.append(1) or read(*given))
    url = data_url(tiny.save_clip(tmp_path / "a.mp4", seed=77).read_bytes(), "video/webm;codecs=vp8,opus")
    assert len(server.create(video_part(url), n=4).choices) == 4
    assert server.create(video_part(url)).usage.prompt_tokens_details.cached_tokens
    assert len(reads) == 1


def test_the_command_serves_on_loopback_and_lets_answers_finish_on_sigterm(smol, library):
    wanted = library.generate(messages=asking(), max_new_tokens=1500, ignore_eos=True).text
    flags = [f"--model={smol}", "--device=cpu", "--served-model-name=tiny", "--port=0", "--drafter=none"]
    with subprocess.Popen(
        [sys.executable, "-m", "parallelvlm", "serve", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            server = Running(re.search(r"serving tiny at http://127.0.0.1:(\d+)/v1", process.stderr.readline())[1])
            assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("tiny").id]
            assert server.http.get("/health").status_code == 200
            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(server.post, max_tokens=1500, ignore_eos=True)
                wait_until(lambda: server.metric("requests_running"))
                process.send_signal(signal.SIGTERM)
                assert json.loads(reply.result().text)["choices"][0]["message"]["content"] == wanted
            assert process.wait(60) == 0
        finally:
            process.kill()
