"""Tiny Qwens that know the tags of tool calls, and a way to make any model write a given answer."""

from contextlib import contextmanager
from unittest import mock

import pytest

from parallelvlm.engine.sampling import Sampler

from support import peers, tiny

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
PUBLISHED = peers.FOLDER / "trl" / "trl" / "chat_templates"
# Each published template's file, with the family that has it.
FAMILIES = {"qwen2_5_vl": "qwen2_5", "qwen3_vl": "qwen3", "qwen3_5_think": "qwen3_5", "qwen3_8": "qwen3_5"}
# For the tests that need no published one. It has Qwen3-VL's notation.
OWN = """
{%- if tools %}{{ '<|im_start|>system\\nFor a <tool_call>: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' + '<tool_response>' * (m.role == 'tool') }}
    {%- for c in m.content %}
        {{- c.text if c.type == 'text' else '<|vision_start|><|' + c.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
    {%- for call in m.tool_calls %}{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}{% endfor %}
    {{- '</tool_response>' * (m.role == 'tool') + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""".lstrip()


def tool(name, properties=None, description="It does that.", **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(properties or ())}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters, **more},
    }


ZOOM = tool("zoom", {"level": {"type": "integer", "minimum": 1, "maximum": 9}, "side": {"enum": ["left", "right"]}})
PAUSE = tool("pause")


def json_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml_call(name, **arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def save_caller(folder, template="own"):
    """The folder of a tiny model with this chat template. A test of a published one is skipped if that is absent."""
    if template != "own" and not PUBLISHED.exists():
        pytest.skip("run `make trl`")
    family = FAMILIES.get(template, "qwen3")
    tokenizer = tiny.make_tokenizer(family, tiny.CORPUS)
    tokenizer.add_tokens(TAGS)
    processor, config = tiny.make_parts(family, tokenizer, padding=8, layers=2, key_heads=1)
    config.text_config.max_position_embeddings = 8192
    processor.chat_template = OWN if template == "own" else (PUBLISHED / f"{template}.jinja").read_text("utf-8")
    return tiny.save_checkpoint(family, folder, parts=(processor, config))


@contextmanager
def writing(decoder, text):
    """Meanwhile the model wants to write this and end its turn. A constraint can still overrule it."""
    tokenizer, scores = decoder.processor.tokenizer, Sampler.scores
    script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    def scripted(sampler, logits, answer):
        logits = logits.clone()
        logits[script[min(len(answer), len(script) - 1)]] += 1000
        return scores(sampler, logits, answer)

    with mock.patch.object(Sampler, "scores", scripted):
        yield script
