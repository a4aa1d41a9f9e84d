"""The tools that a model may call, in OpenAI's form or as Python functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from parallelvlm.errors import OptionError, first_line
from parallelvlm.options.declaring import SWITCH, Kind, Options, check_json_object, check_text, check_type, option

MAX_TOOLS = 512
MODES = ("auto", "none", "required")
AnyTool = dict[str, Any] | Callable[..., Any]


class Tool(NamedTuple):
    definition: dict[str, Any]  # as a chat template gets it: {"type": "function", "function": {...}}

    @classmethod
    def of(cls, where: str, given: AnyTool) -> "Tool":
        definition = _described(where, given) if callable(given) else given
        check_json_object(where, definition)
        if definition.get("type", "function") != "function":
            raise OptionError(f"{where} has the type {definition['type']!r:.60}; only function is supported")
        if "function" not in definition:
            function = {name: value for name, value in definition.items() if name != "type"}
            definition = {"type": "function", "function": function}
        check_type(f"the function of {where}", definition["function"], dict, "a dict")
        check_text(f"the name of {where}", definition["function"].get("name"))
        check_type(f"the parameters of {where}", definition["function"].get("parameters"), dict | None, "a schema")
        return cls(definition)

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @property
    def parameters(self) -> dict[str, Any]:
        """The schema of its arguments, which are always an object."""
        none = {"properties": {}, "additionalProperties": False}
        given: dict[str, Any] = self.definition["function"].get("parameters") or none
        return given | {"type": "object"}

    @property
    def is_strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))


def _described(where: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # it has several kinds of its own
        raise OptionError(f"{where} needs type hints and a Google-style docstring: {first_line(error)}") from error


def _check_tools(name: str, tools: object) -> None:
    if not (isinstance(tools, list | tuple) and len(tools) <= MAX_TOOLS):
        raise OptionError(f"{name} must be a list of up to {MAX_TOOLS} tools; got {tools!r:.60}")


def _named_in(choice: object) -> str | None:
    match choice:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _check_choice(name: str, choice: object) -> None:
    if choice not in MODES and _named_in(choice) is None:
        raise OptionError(f'{name} must be {", ".join(MODES)} or {{"name": ...}}; got {choice!r:.60}')


@dataclass(frozen=True)
class ToolOptions(Options):
    tools: Sequence[AnyTool] | None = option(Kind(_check_tools))
    tool_choice: str | Mapping[str, Any] | None = option(Kind(_check_choice))
    parallel_tool_calls: bool = option(SWITCH._replace(flag=None), default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [tool.name for tool in self.offered]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OptionError(f"two of the tools are named {repeated[0]!r:.60}")
        if self.is_required and not self.callable:
            wanted = _named_in(self.tool_choice)
            raise OptionError(f"tool_choice needs a tool{f' named {wanted!r:.60}' if wanted else ''} in tools")

    @cached_property
    def offered(self) -> list[Tool]:
        """Those that the prompt has."""
        tools = [Tool.of(f"tools[{index}]", given) for index, given in enumerate(self.tools or ())]
        return [] if self.tool_choice == "none" else tools

    @property
    def callable(self) -> list[Tool]:
        named = _named_in(self.tool_choice)
        return [tool for tool in self.offered if named in (None, tool.name)]

    @property
    def is_required(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def allows_several(self) -> bool:
        return self.parallel_tool_calls and _named_in(self.tool_choice) is None


NO_TOOLS = ToolOptions()


class ToolKeywords(TypedDict, total=False):
    tools: Sequence[AnyTool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
