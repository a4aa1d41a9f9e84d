"""Tools and reasoning through both of OpenAI's APIs, with its own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import tiny
from support.serving import asking, data_url, serving, video_part
from support.tools import PAUSE, ZOOM, json_call, writing, xml_call

LEFT = '{"level": 2, "side": "left"}'
TWO_CALLS = f"I will look.\n{json_call('zoom', LEFT)}\n{json_call('pause', '{}')}"
FLAT = [{"type": "function", **each["function"]} for each in (ZOOM, PAUSE)]


class Caption(pydantic.BaseModel):
    colour: Literal["red", "green"]


@pytest.fixture(scope="module")
def library(caller):
    return tiny.load_plain(caller())


@pytest.fixture
def server(library):
    with serving(library, max_new_tokens=200) as running:
        yield running


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def spelt(logprobs):
    return b"".join(bytes(own.bytes) for own in logprobs).decode(errors="replace")


def test_calls_come_whole_and_streamed_and_can_be_sent_back(server, library):
    options = {"model": "tiny", "messages": asking(), "tools": [ZOOM, PAUSE], "logprobs": True}
    with writing(library, TWO_CALLS):
        [whole] = server.openai.chat.completions.create(**options).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        [streamed] = state.get_final_completion().choices
    for choice in (whole, streamed):
        assert (choice.message.content, spelt(choice.logprobs.content)) == ("I will look.",) * 2
        assert (calls_of(choice.message), choice.finish_reason) == ([("zoom", LEFT), ("pause", "{}")], "tool_calls")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in choice.message.tool_calls]
        history = [*asking(), choice.message, *results]
        plain = [*asking(), whole.message.model_dump(), *results]
        wanted = library.generate(messages=plain, tools=[ZOOM, PAUSE], max_new_tokens=12)
        assert server.create(messages=history, tools=[ZOOM, PAUSE]).choices[0].message.content == wanted.text


def test_each_form_of_tool_choice(server, library):
    def called(choice, **more):
        with writing(library, TWO_CALLS.partition("\n")[2]):
            [own] = server.create(tools=[ZOOM, PAUSE], tool_choice=choice, max_tokens=200, **more).choices
        assert (own.message.content is None) == bool(own.message.tool_calls)
        return [name for name, _ in calls_of(own.message)]

    pause = {"type": "function", "function": {"name": "pause"}}
    assert (called("none"), called("required"), called(pause)) == ([], ["zoom", "pause"], ["pause"])
    assert called("auto", parallel_tool_calls=False) == ["zoom"]
    assert set(called({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [pause]}})) == {"pause"}
    [cut] = server.create(tools=[ZOOM], tool_choice="required", max_tokens=5).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


def test_a_thinking_models_reasoning_comes_apart_from_its_call(caller):
    thinker = tiny.load_plain(caller("qwen3_8"))
    written = f"Hm.\n</think>\n\nSo.\n\n{xml_call('zoom', level=2, side='left')}"
    with serving(thinker) as server, writing(thinker, written) as script:
        reply = server.create(tools=[ZOOM], max_tokens=200, logprobs=True)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, calls_of(message)) == ("Hm.", "So.", [("zoom", LEFT)])
        assert spelt(reply.choices[0].logprobs.content) == "So."
        thought = script.index(thinker.processor.tokenizer.convert_tokens_to_ids("</think>")) + 1
        assert reply.usage.completion_tokens_details.reasoning_tokens == thought

        response = server.openai.responses.create(model="tiny", input="Why?", tools=FLAT[:1])
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": response.output[2].call_id, "output": "Done"}
        again = server.openai.responses.create(
            model="tiny", input=[*asking_once(), *response.output, result], tools=FLAT[:1]
        )
        as_chat = [*asking(), message, {"role": "tool", "tool_call_id": "1", "content": "Done"}]
        assert again.usage.input_tokens == server.create(messages=as_chat, tools=[ZOOM]).usage.prompt_tokens

        lengths = [
            server.create(reasoning_effort=each).usage.prompt_tokens for each in ("none", "low", "xhigh", "high")
        ]
        assert len(set(lengths)) == 3 and lengths[-1] == lengths[-2]
        assert not hasattr(server.create(reasoning_effort="none").choices[0].message, "reasoning_content")


def asking_once():
    return [{"role": "user", "content": "Why?"}]


def test_a_response_is_the_chat_completion_of_the_same_input(server, clip):
    picture = tiny.pictures(1, 1)[0]
    picture.save(path := clip.with_name("picture.png"))
    url, video = data_url(path.read_bytes(), "image/png"), video_part(clip)
    parts = [{"type": "input_image", "image_url": url, "detail": "low"}, video | {"type": "input_video"}]
    options = {"model": "tiny", "instructions": "Be brief.", "max_output_tokens": 12, "temperature": 0.8}
    options |= {"input": [{"role": "user", "content": [*parts, {"type": "input_text", "text": "Why?"}]}]}
    options |= {"include": ["message.output_text.logprobs"], "extra_body": {"seed": 3, "presence_penalty": 1}}
    messages = [{"role": "system", "content": "Be brief."}]
    messages += asking({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, video)
    wanted = server.create(messages=messages, temperature=0.8, seed=3, presence_penalty=1)
    whole = server.openai.responses.create(**options)
    *events, last = server.openai.responses.create(**options, stream=True)
    for response in (whole, last.response):
        assert (
            response.output_text == spelt(response.output[0].content[0].logprobs) == wanted.choices[0].message.content
        )
        assert (response.usage.input_tokens, response.usage.output_tokens) == (wanted.usage.prompt_tokens, 12)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "".join(event.delta for event in events if event.type.endswith("text.delta")) == whole.output_text


def test_a_responses_events_have_openais_types_and_order(server, library):
    with writing(library, TWO_CALLS):
        body = {"input": "Why?", "tools": FLAT}
        lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
        whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
        with server.openai.responses.stream(model="tiny", **body) as stream:
            final = stream.get_final_response()
    events = [
        pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line[:5] == "data:"
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [f"event: {event.type}" for event in events] == [line for line in lines if line[:6] == "event:"]
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    text = ["output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"]
    names = [event.type.removeprefix("response.") for event in events if event.type != "response.output_text.delta"]
    assert names == ["created", "in_progress", *text, *call, *call, "completed"]
    for response in (whole, final):
        calls = [(item.name, item.arguments) for item in response.output[1:]]
        assert (response.output_text, calls) == ("I will look.", [("zoom", LEFT), ("pause", "{}")])


def test_a_response_is_parsed_forced_and_never_stored(server):
    responses, asked = server.openai.responses, {"model": "tiny", "input": "Why?"}
    assert responses.parse(**asked, text_format=Caption).output_parsed.colour in ("red", "green")
    [call] = responses.create(**asked, tools=FLAT, tool_choice={"type": "function", "name": "zoom"}).output
    assert json.loads(call.arguments).keys() == {"level", "side"}
    for stateful in ({"previous_response_id": "resp_1"}, {"conversation": "1"}, {"background": True}):
        with pytest.raises(openai.BadRequestError, match=f"{next(iter(stateful))} is not supported"):
            responses.create(**asked, **stateful)
    with pytest.raises(openai.BadRequestError, match=r"tools\.0"):
        responses.create(**asked, tools=[{"type": "web_search"}])


def test_a_stop_string_keeps_the_calls_before_it(server, library):
    with writing(library, f"{json_call('zoom', LEFT)}\nObservation: {json_call('pause', '{}')}"):
        [choice] = server.create(tools=[ZOOM, PAUSE], stop="Observation", max_tokens=200).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("zoom", LEFT)], "tool_calls")
