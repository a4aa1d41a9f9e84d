"""The body of a chat completion request, and the decoder's options for it."""

from typing import Any, Literal

from pydantic import Field, model_validator

from parallelvlm.models.template import Template
from parallelvlm.options import GenerationOptions, PromptOptions
from parallelvlm.prompts.messages import MAX_MESSAGES
from parallelvlm.server.body import HARMLESS, Effort, OpenAiBody
from parallelvlm.server.errors import ApiError
from parallelvlm.server.parts import NO_LIMIT, Function, Message, Part, Tool

MAX_ANSWERS = 16
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")  # a template gets the nearest that it knows
ANY_OBJECT = {"type": "object"}


class NamedSchema(Part):
    IGNORED = {"name", "description", "strict"}  # it is always enforced, and never shown to the model

    schema_: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema, and no other, needs a json_schema")
        return self


class StreamOptions(Part):
    IGNORED = {"include_obfuscation", "continuous_usage_stats"}  # the second is vLLM's; the last chunk has the usage

    include_usage: bool = False


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: list[Tool] = []


class ToolChoice(Part):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> "ToolChoice":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"the type {self.type} needs a field of that name, and no other")
        return self


class ChatRequest(OpenAiBody):
    IGNORED = {*HARMLESS, "prediction"}
    OFF = {
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), (NO_LIMIT,)),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "best_of": (1,),
        "echo": (False,),
    }

    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None  # these two are vLLM's. Here the last message's role decides
    add_generation_prompt: bool | None = None

    def check(self) -> None:
        """Checks the fields that have to agree with one another."""
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        is_continued = self.messages[-1].role == "assistant"
        for name, only in (("continue_final_message", is_continued), ("add_generation_prompt", not is_continued)):
            if getattr(self, name) not in (None, only):
                rule = "a last message is continued if, and only if, it is the assistant's"
                raise ApiError(400, f"{name} can be only {str(only).lower()} here: {rule}", name)
        if self.structured_outputs and self.response_format.type != "text":
            raise ApiError(400, "give response_format or structured_outputs, not both", "structured_outputs")

    @property
    def answers(self) -> int:
        return self.n

    def scope(self, client: str | None) -> str | None:
        return self.cache_scope(client, self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier)

    def prompt_options(self, template: Template) -> dict[str, Any]:
        """`reasoning_effort` sets those variables for it that the template has. A model with none is not changed."""
        options, effort = self.served(PromptOptions), self.reasoning_effort
        implied: dict[str, Any] = {}
        if effort == "none" or (effort and template.uses("enable_thinking")):
            implied["enable_thinking"] = effort != "none"
        if effort and effort != "none" and template.uses("reasoning_effort"):
            known = [level for level in reversed(LEVELS) if template.uses(level)] or [effort]
            implied["reasoning_effort"] = min(known, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
        return options | {"chat_template_kwargs": implied | options.get("chat_template_kwargs", {})}

    @property
    def tool_options(self) -> dict[str, Any]:
        tools, choice = self.tools, self.tool_choice
        mode: Any = choice
        if isinstance(choice, ToolChoice) and (allowed := choice.allowed_tools):
            names = {tool.function.name for tool in allowed.tools}
            if unknown := names - {tool.function.name for tool in tools}:
                raise ApiError(400, f"tool_choice allows {min(unknown)!r:.60}, which is not in tools", "tool_choice")
            tools, mode = [tool for tool in tools if tool.function.name in names], allowed.mode
        elif isinstance(choice, ToolChoice):
            mode = choice.model_dump()
        definitions = [tool.model_dump(exclude_unset=True) for tool in tools]
        return {"tools": definitions, "tool_choice": mode, "parallel_tool_calls": self.parallel_tool_calls}

    def generation(self, choice: int, token_limit: int) -> dict[str, Any]:
        """The decoder's options for one of the `n` answers. What the request leaves out is the checkpoint's."""
        tokens = min(self.max_completion_tokens or self.max_tokens or token_limit, token_limit)
        if (self.min_tokens or 0) > tokens:
            raise ApiError(400, f"min_tokens is more than the {tokens:,} that the answer may have", "min_tokens")
        options = {
            "max_new_tokens": tokens,
            "min_new_tokens": self.min_tokens,
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "choices": self.structured_outputs and self.structured_outputs.choice,
            "json_schema": self._schema,
        }
        return options | self.served(GenerationOptions) | self._sampling

    @property
    def _schema(self) -> dict[str, Any] | None:
        if outputs := self.structured_outputs:
            return ANY_OBJECT if outputs.json_object else outputs.json_
        if named := self.response_format.json_schema:
            return named.schema_
        return ANY_OBJECT if self.response_format.type == "json_object" else None

    @property
    def _sampling(self) -> dict[str, Any]:
        """OpenAI has no `do_sample`. A temperature or a filter asks for it."""
        if 0 in (self.temperature, self.top_p):
            return {"do_sample": False, "min_p": None}
        filters = (self.top_p or 1) < 1, (self.top_k or 0) > 0, self.served(GenerationOptions).get("min_p")
        return {
            "do_sample": bool(self.temperature or any(filters)) or None,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),
        }
