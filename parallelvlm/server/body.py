"""A request's body: how it is parsed, and the fields that chat completions and responses share."""

import hashlib
import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, Json, ValidationError, model_validator

from parallelvlm.options import GenerationOptions, PromptOptions
from parallelvlm.server.errors import ApiError
from parallelvlm.server.json_limits import check_structure
from parallelvlm.server.parts import MediaOptions, Part, or_text, serving

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS = 16, 256, 20
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]]
SomeBody = TypeVar("SomeBody", bound="Body")


class Body(Part):
    model: str | None = None

    @classmethod
    def parse(cls: type[SomeBody], body: bytes) -> SomeBody:
        check_structure(body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as invalid:
            raise _refusal(invalid) from None

    @property
    def answers(self) -> int:
        return 1

    def cache_scope(self, *names: object) -> str | None:
        """Requests share work only if this is equal, or reuse would tell one of another's prompt."""
        if all(name is None for name in names):
            return None
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def _refusal(invalid: ValidationError) -> ApiError:
    """Of the forms that a field may take, the error is about the one that got furthest."""
    errors = invalid.errors(include_input=False)
    error = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    place = ".".join(str(step) for step in error["loc"] if "[" not in str(step))[:200]  # less the names of types
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"{place} is not supported", place, "unsupported_parameter")
    problem = error["msg"].removeprefix("Value error, ")[:300]
    names_itself = place and problem.startswith(place)
    return ApiError(400, problem if names_itself else f"{place or 'the body'}: {problem}", place or None)


class StructuredOutputs(Part):
    """vLLM's way to constrain an answer."""

    OFF = {"json_object": (False,)}

    choice: list[str] | None = None
    json_: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: bool = False

    @model_validator(mode="after")
    def _has_one(self) -> "StructuredOutputs":
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of choice, json and json_object")
        return self


@serving(PromptOptions, GenerationOptions)
class OpenAiBody(Body):
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    parallel_tool_calls: bool = True
    prompt_cache_key: str | None = None
    user: str | int | None = None
    safety_identifier: str | None = None  # OpenAI's newer name for `user`
    # The rest are vLLM's, or OpenAI's only in chat completions.
    media_io_kwargs: MediaOptions = MediaOptions()
    structured_outputs: StructuredOutputs | None = None
    min_tokens: int | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    stop: Annotated[Stops, or_text(lambda stop: [stop], Stops)] = Field([], max_length=MAX_STOPS)
    cache_salt: str | None = None


HARMLESS = ("metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options")
