"""How a model writes a call to a tool, and how tools are shown to a model whose chat template has none."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from parallelvlm.answer import ToolCall
from parallelvlm.models.xml_calls import MARK, read_xml_call
from parallelvlm.options.tools import ToolOptions

OPENING, CLOSING = "<tool_call>", "</tool_call>"
TAGS = (OPENING, CLOSING, "<tool_response>", "</tool_response>")
REQUEST = '\n\nThese tools are available:\n{}\nCall one, as JSON with its "name" and its "arguments".'
RESULT = "The tool{} gave this result:\n"


class CallTags(NamedTuple):
    """The tokens around a call."""

    opening: int
    closing: int
    is_xml: bool = False  # as Qwen3.5 writes what is between them. Earlier Qwens write JSON

    @classmethod
    def of(cls, tokenizer: Any, template: str) -> "CallTags | None":
        """None unless the chat template offers tools, and has the model write its calls between these tags."""
        added = tokenizer.get_added_vocab()
        is_used = "tools" in template and OPENING in template
        has_tokens = {OPENING, CLOSING} <= added.keys()
        return cls(added[OPENING], added[CLOSING], MARK in template) if is_used and has_tokens else None


class Calling(NamedTuple):
    """What an answer may call. With no tags a call is required, and it is the whole answer."""

    options: ToolOptions
    tags: CallTags | None

    def read(self, tokenizer: Any, ids: Sequence[int]) -> ToolCall | None:
        """The call that these tokens spell, without its tags. None if it is malformed, or to an unknown tool."""
        text, tools = (
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip(),
            self.options.callable,
        )
        try:
            call = read_xml_call(tokenizer, text, tools) if text.startswith(MARK) else json.loads(text)
            json.dumps(call, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON has
        except (ValueError, RecursionError):
            return None
        if not (isinstance(call, dict) and call.get("name") in [tool.name for tool in tools]):
            return None
        arguments = call.get("arguments", {})
        is_whole = isinstance(arguments, dict) and ("arguments" in call or len(call) == 1)
        return ToolCall(call["name"], arguments) if is_whole else None


def as_plain_messages(messages: Sequence[dict[str, Any]], options: ToolOptions) -> list[dict[str, Any]]:
    """Writes calls, results and the tools of a required call as text, since a template without tools drops them."""
    plain: list[dict[str, Any]] = []
    names = {call.get("id"): call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
    for message in messages:
        own = {name: value for name, value in message.items() if name not in ("tool_calls", "tool_call_id")}
        if calls := message.get("tool_calls"):
            own = _followed_by(own, "\n" * bool(own["content"]) + _lines([call["function"] for call in calls]))
        if message["role"] == "tool":
            name = names.get(message.get("tool_call_id") or "")
            heading = {"type": "text", "text": RESULT.format(f" {name}" if name else "")}
            own = {"role": "user", "content": [heading, *message["content"]]}
        plain.append(own)
    if options.is_required:  # after the media, whose prefill then serves any tools
        plain[-1] = _followed_by(
            plain[-1], REQUEST.format(_lines([tool.definition["function"] for tool in options.callable]))
        )
    return plain


def _lines(values: Sequence[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _followed_by(message: dict[str, Any], text: str) -> dict[str, Any]:
    return message | {"content": [*message["content"], {"type": "text", "text": text}]}
