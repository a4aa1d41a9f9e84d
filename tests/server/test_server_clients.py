"""Other people's clients against a running server: libraries, applications' requests, a browser and a fuzzer."""

import io
import json
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings

from parallelvlm.cli import main

from support import tiny
from support.serving import asking, data_url, serving, video_part
from support.tools import PAUSE, ZOOM, json_call, tool, writing

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it would fetch its list of prices
pytestmark = pytest.mark.slow
LEFT = {"level": 2, "side": "left"}
ZOOM_LEFT = json_call("zoom", json.dumps(LEFT))


class Caption(pydantic.BaseModel):
    """What the video shows."""

    colour: Literal["red", "green"]


@pytest.fixture(scope="module")
def library(caller):
    return tiny.load_plain(caller())


@pytest.fixture
def server(library):
    with serving(library, max_new_tokens=100) as running:
        yield running


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, library, use_responses_api):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", base_url=f"{server.url}/v1", api_key="key", use_responses_api=use_responses_api)
    assert model.invoke("Why?").text == library.generate(messages=asking(), max_new_tokens=100).text
    with writing(library, ZOOM_LEFT):
        bound = model.bind_tools([ZOOM, PAUSE])
        first, *rest = bound.stream("Why?")
        replies = [bound.invoke("Why?"), sum(rest, first)]
    for reply in replies:
        [call] = reply.tool_calls
        assert (call["name"], call["args"]) == ("zoom", LEFT)
        with writing(library, "A ball."):
            assert (
                bound.invoke([HumanMessage("Why?"), reply, ToolMessage("Done", tool_call_id=call["id"])]).text
                == "A ball."
            )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Caption, method=method).invoke("Why?"), Caption)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(server, library, clip, provider):
    import litellm

    ask = partial(litellm.completion, f"{provider}/tiny", api_base=f"{server.url}/v1", api_key="key", num_retries=0)
    wanted = library.generate(clip, "Why?", max_new_tokens=12, presence_penalty=1).text
    assert ask(asking(video_part(clip)), max_tokens=12, presence_penalty=1).choices[0].message.content == wanted
    with writing(library, ZOOM_LEFT):
        streamed = litellm.stream_chunk_builder(list(ask(asking(), tools=[ZOOM], stream=True)))
        replies = [ask(asking(), tools=[ZOOM]), streamed]
    for reply in replies:
        [call] = (message := reply.choices[0].message).tool_calls
        assert json.loads(call.function.arguments) == LEFT
        assert ask(
            [*asking(), message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}], tools=[ZOOM]
        ).usage
    assert Caption.model_validate_json(ask(asking(), response_format=Caption).choices[0].message.content)
    with pytest.raises(litellm.ContextWindowExceededError):
        ask(asking(question="word " * 9000))


def picture_url(seed):
    tiny.pictures(seed, 1)[0].save(file := io.BytesIO(), "JPEG")
    return data_url(file.getvalue(), "image/jpeg")


@pytest.fixture(params=["with tools", "without"])
def either(request, library, smol):
    """A server whose model's template has tools, and one like the default."""
    decoder = library if request.param == "with tools" else tiny.load_plain(smol)
    with serving(decoder, max_new_tokens=100) as running:
        yield running, decoder


def test_frigates_descriptions_and_chat(either):
    server, decoder = either
    frames = [{"type": "image_url", "image_url": {"url": picture_url(seed), "detail": "low"}} for seed in range(3)]
    schema = Caption.model_json_schema() | {"additionalProperties": False}
    review = {"type": "json_schema", "json_schema": {"name": "review_metadata", "strict": True, "schema": schema}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Describe it."}, *frames]}]
    create = partial(server.openai.chat.completions.create, model="tiny")
    assert Caption.model_validate_json(create(messages=messages, response_format=review).choices[0].message.content)

    search = tool("search_objects", {"camera": {"type": "string"}, "limit": {"type": "integer", "default": 25}})
    call = {"id": "call_1", "type": "function", "function": {"name": "search_objects", "arguments": '{"limit": 1}'}}
    chat = [{"role": "system", "content": "You watch cameras."}, {"role": "user", "content": "Who came?"}]
    chat += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "call_1", "name": "search_objects", "content": "[]"}]
    with writing(decoder, "Nobody."):
        *chunks, last = create(
            messages=chat, tools=[search], tool_choice="auto", stream=True, stream_options={"include_usage": True}
        )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Nobody." and last.usage.prompt_tokens


def test_open_webuis_chat(either):
    server, decoder = either
    sliders = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 0, "max_tokens": 131_072}
    sliders |= {
        "frequency_penalty": 1.1,
        "presence_penalty": 0,
        "logit_bias": {"5": -100},
        "reasoning_effort": "medium",
    }
    call = {"index": 0, "id": "1", "type": "function", "function": {"name": "get_current_timestamp", "arguments": "{}"}}
    messages = [*asking({"type": "image_url", "image_url": {"url": picture_url(1)}})]
    messages += [{"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm."}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": '{"current_timestamp": 1}'}]
    with writing(decoder, "Noon."):
        reply = server.post(
            messages=messages, tools=[tool("get_current_timestamp")], stream=True, stop=["###"], **sliders
        )
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "Noon."


@contextmanager
def empty_site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}"
        finally:
            web.shutdown()


FETCH = """async ([url, key]) => {
    const body = JSON.stringify({messages: [{role: "user", content: "Why?"}], max_tokens: 2, stream: true});
    const headers = {"Content-Type": "application/json", "Authorization": `Bearer ${key}`, "X-Stainless-Lang": "js"};
    try {
        const reply = await fetch(`${url}/v1/chat/completions`, {method: "POST", headers, body});
        return [reply.status, (await reply.text()).endsWith("[DONE]\\n\\n")];
    } catch { return "blocked"; }
}"""


def test_only_a_page_of_a_named_origin_can_call_the_server(library, tmp_path):
    from support.browsing import chromium

    with chromium() as browser, empty_site(tmp_path) as named, empty_site(tmp_path) as other:

        def call(origin, server, key="key"):
            (page := browser.new_page()).goto(origin)
            return page.evaluate(FETCH, [server.url, key])

        with serving(library, allowed_origins=(named.upper() + "/",), api_keys=("key",)) as server:
            assert [call(named, server), call(named, server, "wrong")] == [[200, True], [401, False]]
            assert call(other, server) == "blocked" and server.metric("requests_total", status="200") == 1
        with serving(library) as server:
            assert call(named, server) == "blocked" and not server.metric("requests_total", status="200")


@pytest.mark.parametrize(
    ("origin", "problem"), [("*", "add --api-key"), ("localhost:3000", "a scheme"), ("http://a/page", "a scheme")]
)
def test_a_wrong_origin_is_refused_at_once(origin, problem, capsys):
    assert main(["serve", "--allowed-origins", origin]) == 2 and problem in capsys.readouterr().err


def test_schemathesis_finds_no_server_error(library, clip):
    """Random bodies seldom get past validation, so each is also tried with a real prompt in it."""
    import schemathesis

    prompts = {"messages": asking(video_part(clip)), "input": "Why?", "video": video_part(clip)["video_url"]}
    statuses = []
    with serving(library, max_new_tokens=2) as server:
        document = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        for operation in (each.ok() for each in document.get_all_operations()):
            for mode in schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]:

                @settings(max_examples=int(os.environ.get("PARALLELVLM_FUZZ", "25")) if operation.body else 3)
                @given(operation.as_strategy(generation_mode=mode))
                def check(case):
                    statuses.append(case.call().status_code)
                    if isinstance(case.body, dict):
                        real = {name: prompts[name] for name in prompts.keys() & case.body.keys()}
                        case.body = case.body | real | {"model": None}
                        statuses.append(case.call().status_code)
                    assert max(statuses[-2:]) < 500, case.body

                check()
    assert statuses.count(200) > 20 and statuses.count(400) > 20
