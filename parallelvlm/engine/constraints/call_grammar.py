"""One call to a tool, whose arguments fit its schema if the tool is strict or a call is required."""

from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from parallelvlm.engine.constraints.schema import Grammar, checked, compiled, leaves, literal, tokenizer_for
from parallelvlm.models import Vlm
from parallelvlm.models.tool_calls import Calling
from parallelvlm.models.xml_calls import resolved, types_of
from parallelvlm.options.tools import Tool

REMARKS = {"title", "description", "default", "examples", "$schema"}  # keywords that rule nothing out
DEFINITIONS = {"$defs", "definitions"}
FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *REMARKS}
VALUE_END = "\n</parameter>"
ANY_TEXT = r"text[lazy]: /(.|\n)*<\/parameter>/"
ANY_PARAMETERS = r'("<parameter=" /[^>\n]+/ ">\n" text "\n")*'


class CallGrammar(Grammar):
    """It is in the model's notation. A schema that XML cannot enforce, such as a string's pattern, gets JSON."""

    def __init__(self, calling: Calling, target: Vlm, eos: Sequence[int], lead: str, tail: str) -> None:
        tokenizer, options, calls = tokenizer_for(target, eos), calling.options, []
        for tool in options.callable:
            schema = _closed(tool.parameters) if tool.is_strict or options.is_required else None
            arguments, _ = checked(_name_of(tool), schema or {"type": "object"}, tokenizer)
            as_json = f"""{literal(f'{{"name": {literal(tool.name)}, "arguments": ')} {arguments} "}}" """
            as_xml = _as_xml(tool, schema, tokenizer) if calling.tags and calling.tags.is_xml else None
            calls.append(as_xml or as_json)
        grammar = f"start: {literal(lead)} ({' | '.join(calls)}) {literal(tail)}\n{ANY_TEXT}"
        matcher = compiled("tools", LLMatcher.grammar_from_lark(grammar), tokenizer)
        super().__init__("a tool's schema", matcher, lead, eos, target.stack.vocabulary)


def _name_of(tool: Tool) -> str:
    return f"the schema of the tool {tool.name!r:.60}"


def _lists_all(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    return isinstance(listed, dict) and isinstance(required, list) and all(name in list(listed) for name in required)


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function would fail on an argument that it does not list, although most tools' schemas allow any."""
    is_plain = _lists_all(parameters) and not parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False} | parameters if is_plain else parameters


def _as_xml(tool: Tool, schema: dict[str, Any] | None, tokenizer: LLTokenizer) -> str | None:
    """The parameters come in the schema's order. With no schema, any may."""
    parameters: list[str | None] = [ANY_PARAMETERS]
    if schema is not None:
        references = [str(value) for key, value, _ in leaves(schema) if key == "$ref"]
        is_movable = all(each.startswith(("#/$defs/", "#/definitions/")) for each in references)
        if not (_lists_all(schema) and schema.keys() <= FLAT_OBJECT and is_movable):
            return None
        parameters = [_parameter(tool, name, schema, tokenizer) for name in schema["properties"]]
    if None in parameters or not _is_bare(tool.name):
        return None
    return " ".join([literal(f"<function={tool.name}>\n"), *filter(None, parameters), literal("</function>")])


def _is_bare(name: str) -> bool:
    return bool(name) and not set(name) & set("<>\n")


def _parameter(tool: Tool, name: str, schema: dict[str, Any], tokenizer: LLTokenizer) -> str | None:
    part = schema["properties"][name]
    types = types_of(part, schema)
    if types and "string" not in types:
        own = part | {key: schema[key] for key in DEFINITIONS & schema.keys()}
        value: str | None = f"{checked(_name_of(tool), own, tokenizer)[0]} {literal(VALUE_END)}"
    else:
        value = _string(part, schema) if types <= {"string", "null"} else None
    if not (value and _is_bare(name)):
        return None
    written = " ".join([literal(f"<parameter={name}>\n"), value, literal("\n")])
    return written if name in schema.get("required", ()) else f"({written})?"


def _string(part: Any, root: dict[str, Any], may_branch: bool = True) -> str | None:
    """A value that is any string or one of a few, or null, with the tag that ends it."""
    if not isinstance(part, dict):
        return None
    part = resolved(part, root)
    rules = part.keys() - REMARKS - {"type", "nullable"}
    if rules == {"anyOf"} and may_branch and "type" not in part:
        branches = [_string(each, root, may_branch=False) for each in part["anyOf"]]
        return None if None in branches else f"({' | '.join(filter(None, branches))})"
    if part.get("type") == "null" and not rules:
        return literal(f"null{VALUE_END}")
    if rules == {"enum"} and all(isinstance(each, str) and _is_bare(each) for each in part["enum"]):
        return f"({' | '.join(literal(each + VALUE_END) for each in part['enum'])})"
    return None if rules else "text"
