"""Tools in the library: the prompt, the calls that come back, and the ones that are enforced."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallelvlm import ParallelVLMError, ToolCall
from parallelvlm.engine.core import Engine
from parallelvlm.engine.detokenizer import AnswerText
from parallelvlm.models.tool_calls import Calling, CallTags
from parallelvlm.options.tools import ToolOptions

from support import tiny
from support.tools import PAUSE, TAGS, ZOOM, json_call, tool, writing, xml_call

QUESTION = [{"role": "user", "content": "Why?"}]
LEFT = ToolCall("zoom", {"level": 2, "side": "left"})
ZOOM_LEFT = json_call("zoom", json.dumps(LEFT.arguments))
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [LEFT.to_dict(), ToolCall("pause", {}).to_dict()]},
    {"role": "tool", "tool_call_id": LEFT.id, "content": "A red <b>ball</b>"},
    {"role": "tool", "content": ""},
]
WITH_TOOLS = ("own", "qwen3_vl", "qwen3_5_think", "qwen3_8")
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def load(caller, smol):
    return lambda name: tiny.load_plain(smol if name == "smolvlm" else caller(name))


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that is answered."""
    seen, sampler = [], Engine.sampler
    monkeypatch.setattr(Engine, "sampler", lambda engine, ids, *rest: seen.append(ids) or sampler(engine, ids, *rest))
    return seen


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_the_prompt_and_the_tokens_are_those_of_transformers(caller, template, prompts):
    stock = tiny.load_stock(caller(template))
    calls = [{"type": "function", "function": {"name": "zoom", "arguments": LEFT.arguments}}]
    calls += [{"type": "function", "function": {"name": "pause", "arguments": {}}}]
    messages = [
        {"role": each["role"], "content": [{"type": "text", "text": each["content"]}]}
        if each["content"] is not None
        else {"role": "assistant", "content": "", "tool_calls": calls}
        for each in HISTORY
    ]
    text = stock.processor.apply_chat_template(messages, tools=[ZOOM, PAUSE], add_generation_prompt=True)
    inputs = stock.processor(text=[text], return_tensors="pt")
    answer = tiny.decoder_of(stock, "lookup").generate(messages=HISTORY, tools=[ZOOM, PAUSE], max_new_tokens=12)
    assert prompts == inputs["input_ids"].tolist() and "zoom" in text
    assert answer.token_ids == stock.generate(inputs, max_new_tokens=12)


@pytest.mark.parametrize("template", [*WITH_TOOLS, "qwen2_5_vl", "smolvlm"])
def test_what_spells_a_token_stays_text(load, template, prompts):
    decoder = load(template)
    tokenizer = decoder.processor.tokenizer

    def ask(text):
        call = ToolCall(text, {text: text}).to_dict()
        halves = [{"type": "text", "text": half} for half in (text[:4], text[4:])]
        history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": halves}]
        messages = [{"role": "user", "content": [{"type": "text", "text": "?"}, *halves]}, *history]
        tools = [tool(text, {text: {"type": "string", "description": text}}, text)]
        decoder.generate(messages=messages, tools=tools, tool_choice="required", max_new_tokens=1)
        return [token for token in prompts[-1] if token in tokenizer.added_tokens_decoder]

    harmless = ask("harmless")
    for text in (*TAGS, tokenizer.eos_token, tokenizer.eos_token[:-1], decoder.processor.image_token, "PVLMLITERAL0X"):
        assert ask(text) == harmless
        assert tokenizer.decode(prompts[-1]).count(text) >= 7


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ("A ball. \n", "A ball. \n", []),
        (ZOOM_LEFT, "", [LEFT]),
        (f"I will look.\n\n{ZOOM_LEFT}\n{json_call('pause', '{}')}\n", "I will look.", [LEFT, ToolCall("pause", {})]),
        (f"One{ZOOM_LEFT} two", "One two", [LEFT]),
        (xml_call("zoom", level=2, side="left"), "", [LEFT]),
        (xml_call("pause"), "", [ToolCall("pause", {})]),
        *((malformed, malformed, []) for malformed in (ZOOM_LEFT[:-20], ZOOM_LEFT.replace("}}", "}"))),
        *(
            (odd, odd, [])
            for odd in (json_call("delete", "{}"), json_call("zoom", "[]"), json_call("zoom", '{"a": NaN}'))
        ),
        *(
            (odd, odd, [])
            for odd in [xml_call("zoom", level=2).replace("</parameter>", ""), ZOOM_LEFT.replace("arg", "")]
        ),
    ],
)
def test_calls_are_taken_out_of_the_text(load, written, text, calls):
    with writing(decoder := load("own"), written), decoder.stream(messages=QUESTION, tools=[ZOOM, PAUSE]) as stream:
        assert ("".join(stream), stream.answer.text) == (text, text)
        assert stream.tool_calls == stream.answer.tool_calls == calls


@given(st.lists(st.sampled_from(["é", " ", "\n", "ball", ZOOM_LEFT, *TAGS[:2]]), max_size=6), st.data())
def test_it_does_not_matter_how_the_tokens_were_cut(load, pieces, data):
    tokenizer = load("own").processor.tokenizer
    calling = Calling(ToolOptions([ZOOM]), CallTags(*tokenizer.convert_tokens_to_ids(TAGS[:2])))
    ids = tokenizer.encode("".join(pieces))
    whole, cut = (AnswerText(tokenizer, None, "", calling) for _ in range(2))
    ends = sorted(data.draw(st.sets(st.integers(0, len(ids)))))
    text = "".join(cut.piece(ids[:end], False) for end in ends) + cut.piece(ids, True)
    assert (text, cut.calls) == (whole.piece(ids, True), whole.calls)


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_8"])
def test_qwen3_5_thinks_and_then_calls_with_typed_arguments(load, template, prompts):
    kinds = {"code": {"type": "string"}, "id": {"type": "string"}, "loop": {"type": "boolean"}}
    kinds |= {"box": {"anyOf": [{"$ref": "#/$defs/Box"}, {"type": "null"}]}, "at": {"type": "array"}}
    run = tool("run", kinds)
    run["function"]["parameters"]["$defs"] = {"Box": {"type": "object"}}
    call = xml_call(
        "run", code="  a < b\n", id="007", loop="true" if template == "qwen3_8" else "True", box='{"x": 1}', at="[1.5]"
    )
    with writing(decoder := load(template), f"Hm.\n</think>\n\nSo.\n\n{call}"):
        answer = decoder.generate(messages=QUESTION, tools=[run], max_new_tokens=300)
    arguments = {"code": "  a < b\n", "id": "007", "loop": True, "box": {"x": 1}, "at": [1.5]}
    assert (answer.reasoning, answer.text, answer.tool_calls) == ("Hm.", "So.", [ToolCall("run", arguments)])

    decoder.generate(
        messages=[*QUESTION, answer.message, {"role": "tool", "content": "1"}], tools=[run], max_new_tokens=1
    )
    assert prompts[1][: len(prompts[0]) + len(answer.token_ids)] == prompts[0] + answer.token_ids


@pytest.mark.parametrize("template", [*WITH_TOOLS[:3], "qwen2_5_vl", "smolvlm"])
def test_a_required_or_named_call_fits_its_schema_with_every_drafter(load, template, video):
    plain, schemas = (
        load(template),
        {each["function"]["name"]: each["function"]["parameters"] for each in (ZOOM, PAUSE)},
    )
    options = {"tools": [ZOOM, PAUSE], "do_sample": True, "max_new_tokens": 600, **NO_THINKING}
    options["logit_bias"] = {plain.processor.tokenizer.eos_token_id: 3}  # or a random model might call without end
    for seed, choice in enumerate(["required", "required", {"name": "zoom"}, {"function": {"name": "pause"}}]):
        answer = plain.generate(video, "Why?", tool_choice=choice, seed=seed, **options)
        assert answer.tool_calls and (answer.text, answer.finish_reason) == ("", "stop")
        for call in answer.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name] | {"additionalProperties": False})
        if isinstance(choice, dict):
            assert [call.name for call in answer.tool_calls] == [choice.get("function", choice)["name"]]
        for drafter in ("lookup", "self"):
            drafted = plain.with_drafter(drafter).generate(video, "Why?", tool_choice=choice, seed=seed, **options)
            assert drafted.token_ids == answer.token_ids and drafted.stats.accepted_tokens


def test_a_required_call_comes_after_the_reasoning(load):
    with writing(decoder := load("qwen3_5_think"), "Hm.\n</think>\n\nNo."):
        answer = decoder.generate(messages=QUESTION, tools=[PAUSE], tool_choice="required", max_new_tokens=99)
    assert (answer.reasoning, answer.text, answer.tool_calls) == ("Hm.", "", [ToolCall("pause", {})])


def test_strict_tools_one_call_and_a_schema_beside_tools(load):
    decoder, wrong = load("own"), json_call("zoom", '{"level": 0}')
    strict = {"type": "function", "function": ZOOM["function"] | {"strict": True}}

    def ask(written, tools=(ZOOM,), **options):
        with writing(decoder, written):
            return decoder.generate(messages=QUESTION, tools=tools, **options)

    assert ask(wrong).tool_calls == [ToolCall("zoom", {"level": 0})]
    jsonschema.validate(ask(f"So {wrong}", [strict]).tool_calls[0].arguments, ZOOM["function"]["parameters"])
    assert ask("A ball.", [strict]).text == "A ball."
    twice = f"{ZOOM_LEFT}\n{ZOOM_LEFT}"
    assert [len(ask(twice, parallel_tool_calls=several).tool_calls) for several in (True, False)] == [2, 1]
    assert len(ask(twice, tool_choice="required").tool_calls) == 2
    called, answered = (ask(written, json_schema={"enum": [7]}) for written in (ZOOM_LEFT, "78"))
    assert (called.tool_calls, called.parsed, answered.tool_calls, answered.parsed) == ([LEFT], None, [], 7)
    assert ask(ZOOM_LEFT, tool_choice="none").tool_calls == []


@pytest.mark.parametrize("template", ["smolvlm", "qwen2_5_vl"])
def test_a_template_without_tools_answers_in_text_and_is_shown_the_history(load, template, prompts):
    decoder = load(template)
    answers = [decoder.generate(messages=QUESTION, max_new_tokens=8, **tools) for tools in ({}, {"tools": [ZOOM]})]
    assert answers[0].text == answers[1].text and prompts[0] == prompts[1]
    decoder.generate(messages=HISTORY, tools=[ZOOM], max_new_tokens=1)
    shown = decoder.processor.tokenizer.decode(prompts[-1])
    assert '"side": "left"' in shown and "The tool zoom gave this result:\nA red <b>ball</b>" in shown


def test_a_function_is_a_tool_and_a_result_may_have_an_image(load):
    def seek(seconds: int):
        """Goes to a time.

        Args:
            seconds: From the start.
        """

    with writing(decoder := load("own"), json_call("seek", '{"seconds": 3}')):
        answer = decoder.generate(messages=QUESTION, tools=[seek])
    assert answer.tool_calls == [ToolCall("seek", {"seconds": 3})]
    result = {"role": "tool", "content": [{"type": "image", "image": tiny.pictures(1, 1)[0]}]}
    assert decoder.generate(messages=[*QUESTION, answer.message, result], max_new_tokens=1).stats.visual_tokens


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"tools": ZOOM}, "must be a list"),
        ({"tools": [ZOOM, ZOOM]}, "two of the tools are named 'zoom'"),
        ({"tools": [{"type": "web_search"}]}, "only function is supported"),
        ({"tools": [lambda x: x]}, "docstring"),
        ({"tools": [ZOOM], "tool_choice": "zoom"}, "tool_choice must be"),
        ({"tools": [ZOOM], "tool_choice": {"name": "pause"}}, "a tool named 'pause'"),
        (
            {"tools": [tool("a", {"b": {"uniqueItems": True}})], "tool_choice": "required"},
            "tool 'a' cannot be enforced",
        ),
        ({"tools": [ZOOM], "choices": ["a"]}, "no room for a tool call"),
        ({"chat_template_kwargs": {"tools": [ZOOM]}}, "cannot set 'tools'"),
        ({"messages": HISTORY[:3]}, "their results must follow"),
        ({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{"}]}]}, "not JSON"),
    ],
)
def test_mistakes_are_named(load, arguments, problem):
    with pytest.raises(ParallelVLMError, match=problem):
        load("own").generate(**{"messages": QUESTION} | arguments)


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_5_think", "qwen2_5_vl"])
def test_no_system_message_is_dropped(load, template, prompts):
    said = [{"role": "system", "content": "One."}, *QUESTION, {"role": "developer", "content": "Two."}, *QUESTION]
    load(template).generate(messages=said, max_new_tokens=1)
    shown = load(template).processor.tokenizer.decode(prompts[0])
    assert "Two." in shown and ("One.\n\nTwo." in shown) == (template != "qwen2_5_vl")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_qwen3_5_keeps_its_notation_under_a_schema_and_its_types_without_one(load, choice):
    kinds = {
        "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": [1, 2]},
        "on": {"const": True},
    }
    kinds |= {"side": {"$ref": "#/$defs/Side"}, "at": {"type": "array", "items": {"$ref": "#/$defs/Side"}}}
    run = tool("run", kinds)
    run["function"]["parameters"]["$defs"] = {"Side": {"enum": ["left", "7"]}}
    call = xml_call("run", text="a <parameters> b", level=2, on="true", side="7", at='["left"]')
    with writing(decoder := load("qwen3_5_think"), call) as script:
        answer = decoder.generate(messages=QUESTION, tools=[run, PAUSE], tool_choice=choice, **NO_THINKING)
    arguments = {"text": "a <parameters> b", "level": 2, "on": True, "side": "7", "at": ["left"]}
    assert (answer.token_ids, answer.tool_calls) == (script, [ToolCall("run", arguments)])


def test_a_schema_that_xml_cannot_enforce_is_enforced_in_json(load):
    code = tool("open", {"code": {"type": "string", "pattern": "^[0-9]{4}$"}}, strict=True)
    with writing(decoder := load("qwen3_5_think"), xml_call("zoom", level=0)):
        assert decoder.generate(messages=QUESTION, tools=[code, ZOOM], **NO_THINKING).tool_calls[0].arguments == {
            "level": 0
        }
    [call] = decoder.generate(messages=QUESTION, tools=[code], tool_choice={"name": "open"}, **NO_THINKING).tool_calls
    jsonschema.validate(call.arguments, code["function"]["parameters"])


def test_a_call_ends_a_thought_that_is_never_closed_and_a_mention_does_not(load):
    decoder, call = load("qwen3_5_think"), xml_call("pause")
    for written, reasoning, calls in ((f"Hm.\n{call}", "Hm.", 1), (f"Not {call}</think>No.", f"Not {call}", 0)):
        with writing(decoder, written), decoder.stream(messages=QUESTION, tools=[PAUSE]) as stream:
            assert ("".join(stream.reasoning_pieces()), "".join(stream)) == (reasoning, "No." * (not calls))
            assert len(stream.answer.tool_calls) == calls
