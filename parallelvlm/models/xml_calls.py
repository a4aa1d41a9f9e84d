"""Qwen3.5's notation for a call. Every value is written bare, so its type has to come from the tool's schema."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from parallelvlm.options.tools import Tool

MARK = "<function="
PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"
WITHOUT_PARAMETERS = re.compile(r"<function=[^>\n]+>\s*</function>")
RESPONSE_TEMPLATE = {  # for transformers' parser
    "start_anchor": "<tool_call>",
    "fields": {
        "call": {
            "open_pattern": r"<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\Z",
            "content": "xml-inline",
            "content_args": {"tag_pattern": PARAMETER},
            "transform": {"name": "{name}", "arguments": "{content}"},
        }
    },
}
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as the chat template writes them
DEEPEST = 8  # references and unions


def read_xml_call(tokenizer: Any, text: str, tools: Sequence[Tool]) -> dict[str, Any] | None:
    """None if anything stands outside the parameters. The parser would skip it, and the tool would run without it."""
    if not WITHOUT_PARAMETERS.fullmatch(re.sub(PARAMETER, "", text, flags=re.DOTALL)):
        return None
    call = tokenizer.parse_response(text, RESPONSE_TEMPLATE, prefix="").get("call") or {}
    schema = next((tool.parameters for tool in tools if tool.name == call.get("name")), {})
    properties = resolved(schema, schema).get("properties")
    known = properties if isinstance(properties, dict) else {}
    typed = {
        name: _typed(value, types_of(known.get(name), schema)) for name, value in call.get("arguments", {}).items()
    }
    return {"name": call.get("name"), "arguments": typed}


def _typed(written: str, types: set[str]) -> Any:
    """JSON, if it is that and of an allowed type other than a string. With no types, any is allowed."""
    with suppress(ValueError, RecursionError):
        value = json.loads(PYTHONS.get(written.strip(), written))
        kind = TYPES.get(type(value), "null")
        if kind != "string" and (not types or kind in types or {kind, *types} >= {"integer", "number"}):
            return value
    return written


def resolved(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of a schema, with what its own `$ref` leads to in the place of that."""
    if not isinstance(reference := part.get("$ref"), str):
        return part
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    own = {name: value for name, value in part.items() if name != "$ref"}
    return target | own if isinstance(target, dict) else part


def types_of(part: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    """Those that a part of a schema allows. It is empty if the part does not say."""
    if not isinstance(part, dict) or depth > DEEPEST:
        return set()
    part = resolved(part, root)
    values = [*_as_list(part.get("enum")), *([part["const"]] if "const" in part else [])]
    types = {*map(str, _as_list(part.get("type"))), *(TYPES.get(type(value), "null") for value in values)}
    for name in ("anyOf", "oneOf", "allOf") if not types else ():
        types = types.union(*(types_of(inner, root, depth + 1) for inner in _as_list(part.get(name))[:DEEPEST]))
    return types | {"null"} if part.get("nullable") else types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
