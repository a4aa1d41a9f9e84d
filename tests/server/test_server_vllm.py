"""vLLM's additions to chat completions, and the values that OpenAI's client can send."""

import base64
import io
import typing

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from parallelvlm import Video, VideoSpecDecoder, load_video
from parallelvlm.options import FrameOptions

from support import tiny
from support.serving import asking, serving, video_part


@pytest.fixture(scope="module")
def library(checkpoint):
    return VideoSpecDecoder.from_pretrained(checkpoint("qwen3"), "none", device="cpu")


def answer_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"], response.json()["usage"]["prompt_tokens"]


def like(library, video, **options):
    answer = library.generate(video, "Why?", max_new_tokens=12, **options)
    return answer.text, answer.stats.prompt_tokens


def test_the_request_of_qwens_model_card(library, clip):
    rules = {"temperature": 1.0, "top_p": 0.95, "presence_penalty": 1.5, "top_k": 20, "min_p": 0.01, "seed": 1}
    rules |= {
        "frequency_penalty": 0.5,
        "logit_bias": {"70": 3},
        "mm_processor_kwargs": {"fps": 1, "do_sample_frames": True},
    }
    with serving(library, max_new_tokens=12, frames=FrameOptions(2)) as server:
        reply = server.post(video_part(clip), max_tokens=81_920, **rules)
    assert answer_of(reply) == like(library, clip, do_sample=True, **rules)


def test_counts_of_frames(library, clip):
    def ask(part=None, **video):
        body = {"media_io_kwargs": {"video": video}, "max_tokens": 12}
        return answer_of(server.post(video_part(clip) | (part or {}), **body))

    with serving(library, frames=FrameOptions(2)) as server:
        assert ask() == like(library, clip, num_frames=2)
        assert ask(num_frames=-1) == ask(num_frames=-1, fps=-1) == like(library, clip)
        assert ask(num_frames=-1, fps=0.5) == ask(num_frames=8, fps=0.5) == like(library, clip, fps=0.5)
        assert ask(num_frames=4, fps=2) == ask({"nframes": 4}, fps=2) == like(library, clip, num_frames=4)
        sized = {"min_pixels": 256, "total_pixels": 1000}
        assert ask(sized) == ask(**sized) == like(library, clip, num_frames=2, **sized) != ask()


def test_a_list_of_frames_is_placed_by_its_indices(library):
    files = [io.BytesIO() for _ in range(4)]
    for picture, file in zip(tiny.pictures(1, 4), files, strict=True):
        picture.save(file, "JPEG")
    part = video_part(
        "data:video/jpeg;base64," + ",".join(base64.b64encode(file.getvalue()).decode() for file in files)
    )
    frames, placing = (
        load_video(files).frames,
        {"fps": 30, "frames_indices": [0, 15, 300, 900], "total_num_frames": 1200, "do_sample_frames": False},
    )
    with serving(library) as server:
        placed = server.post(part, media_io_kwargs={"video": placing}, max_tokens=12)
        assert answer_of(placed) == like(library, Video(frames, [0, 0.5, 10, 30], 40))
        at_a_rate = server.post(part, mm_processor_kwargs={"fps": [4.0]}, max_tokens=12)
        assert answer_of(at_a_rate) == like(library, Video(frames, [0, 0.25, 0.5, 0.75]))
        for wrong in ([0, 1], [3, 2, 1, 0], [0, 1, 2, 1200]):
            refused = server.post(part, media_io_kwargs={"video": placing | {"frames_indices": wrong}})
            assert refused.json()["error"]["param"] == "media_io_kwargs.video.frames_indices"


def test_a_uuid_stands_for_a_video_but_only_with_the_same_key(library, clip, other_clip):
    bare = {"type": "video_url", "video_url": None, "uuid": "mine"}
    with serving(library, api_keys=("key", "other")) as server:
        server.http.headers["Authorization"] = "Bearer key"
        assert server.post(bare).json()["error"]["code"] == "media_not_found"
        for each in (clip, other_clip):
            sent = server.post(video_part(each) | {"uuid": "mine"}, max_tokens=12)
            assert answer_of(server.post(bare, max_tokens=12)) == answer_of(sent) == like(library, each)
        assert server.post(bare, user="else").status_code == 400
        server.http.headers["Authorization"] = "Bearer other"
        assert server.post(bare).status_code == 400
        cached = [server.post(video_part(clip)).json()["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in "12"]
        assert cached[0] == 0 < cached[1]
    with serving(library, media_cache_mb=0.001) as server:
        assert [server.post(part).status_code for part in (video_part(clip) | {"uuid": "mine"}, bare)] == [200, 400]


def test_the_context_a_begun_answer_and_a_schema(library):
    with serving(library) as server:
        assert server.openai.models.list().data[0].max_model_len == 2048
        assert (
            server.post(messages=asking(question="word " * 3000)).json()["error"]["code"] == "context_length_exceeded"
        )
        begun = [*asking(), {"role": "assistant", "content": "A red"}]
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        wanted = library.generate(messages=begun, max_new_tokens=2).text
        assert answer_of(server.post(messages=begun))[0] == answer_of(server.post(messages=begun, **flags))[0] == wanted
        for schema in ({"enum": [7]}, '{"enum": [7]}'):
            assert answer_of(server.post(structured_outputs={"json": schema}))[0] == "7"


def test_logprobs_leave_out_the_space_before_a_choice(smol):
    with serving(tiny.load_plain(smol)) as server:
        [choice] = server.create(logprobs=True, extra_body={"structured_outputs": {"choice": ["é red"]}}).choices
    assert b"".join(bytes(own.bytes) for own in choice.logprobs.content).decode() == choice.message.content == "é red"


def values_of(hint):
    """One value of each form that a type allows. A dict has all its keys in one, and only the required in another."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if hasattr(hint, "__required_keys__"):
        hints = typing.get_type_hints(hint, include_extras=True)
        least = {name: values_of(own)[0] for name, own in hints.items() if "Required[" in str(own)[:30]}
        return [least, *(least | {name: value} for name, own in hints.items() for value in values_of(own)[:4])]
    if origin is typing.Literal:
        return list(inner)
    if origin is dict:
        return [{"1": values_of(inner[1])[0]}]
    if getattr(origin, "__name__", "") in ("list", "Iterable", "Sequence", "SequenceNotStr"):
        return [[value] for value in values_of(inner[0])]
    if origin:
        return [value for own in inner for value in values_of(own)]
    return {str: ["a"], int: [1], float: [0.5, 0], bool: [False, True], type(None): [None]}.get(hint, ["a"])


@pytest.mark.parametrize(
    ("path", "parameters", "least"),
    [
        ("chat/completions", CompletionCreateParamsStreaming, {"messages": asking(), "max_tokens": 1}),
        ("responses", ResponseCreateParamsStreaming, {"input": "Why?", "max_output_tokens": 1}),
    ],
)
def test_every_parameter_of_openais_client_is_served_or_refused_by_name(library, path, parameters, least):
    served = set()
    with serving(library) as server:
        for name, hint in typing.get_type_hints(parameters).items():
            for value in values_of(hint)[:12] if name not in ("model", "messages", "input") else ():
                reply = server.http.post(f"/v1/{path}", json=least | {name: value})
                if reply.status_code == 200:
                    served |= {name} if value else set()
                else:
                    assert reply.status_code == 400 and name in reply.json()["error"]["message"], (
                        name,
                        value,
                        reply.text,
                    )
    assert served >= {"tools", "temperature", "top_p", "metadata", "prompt_cache_options", "parallel_tool_calls"}
