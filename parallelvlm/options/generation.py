"""The options that say how an answer's tokens are picked, and where it ends."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypedDict

from parallelvlm.errors import OptionError
from parallelvlm.options.declaring import (
    ON_OR_OFF,
    SWITCH,
    Kind,
    Options,
    check_integer,
    check_signed,
    check_text,
    check_type,
    integer,
    number,
    option,
    parse_json,
    parse_list,
)

ANSWER_TOKENS, THINKING_TOKENS = 256, 4096  # the defaults of max_new_tokens: the second for a model that thinks first
MAX_LOGPROBS = 100
MAX_CHOICES, MAX_CHOICE_LENGTH = 1024, 1000
MAX_CHOICES_TEXT = 32_000  # characters in all
MAX_BIAS = 100
PENALTY = Kind(partial(check_signed, most=2), {"type": float, "metavar": "X"}, float)


def _check_biases(name: str, biases: Any) -> None:
    """JSON's keys are strings, so an id may be one."""
    check_type(name, biases, Mapping, "a dict from token ids to numbers")
    for token, bias in biases.items():
        is_digits = isinstance(token, str) and token.isdecimal() and len(token) < 10
        if not (is_digits or (isinstance(token, Integral) and int(token) >= 0)):
            raise OptionError(f"the keys of {name} must be token ids; got {token!r:.60}")
        check_signed(f"each value of {name}", bias, MAX_BIAS)


def _check_stop_strings(name: str, value: object) -> None:
    stops = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise OptionError(f"{name} must be one or more non-empty strings; got {value!r}")


def _check_schema(name: str, value: object) -> None:
    if not (isinstance(value, type) and hasattr(value, "model_json_schema")):
        check_type(name, value, dict, "a dict or a pydantic model's class")


def _check_choices(name: str, choices: object) -> None:
    if not (isinstance(choices, list | tuple) and 1 <= len(choices) <= MAX_CHOICES):
        raise OptionError(f"{name} must be a list of 1 to {MAX_CHOICES:,} strings; got {choices!r:.60}")
    for choice in choices:
        check_text("each of the choices", choice)
        if len(choice) > MAX_CHOICE_LENGTH:
            raise OptionError(f"a choice has {len(choice):,} characters; the limit is {MAX_CHOICE_LENGTH:,}")
    if (total := sum(map(len, choices))) > MAX_CHOICES_TEXT:
        raise OptionError(f"the choices have {total:,} characters in all; the limit is {MAX_CHOICES_TEXT:,}")
    if repeated := [choice for choice, count in Counter(choices).items() if count > 1]:
        raise OptionError(f"the choices have {repeated[0]!r:.60} more than once")


@dataclass(frozen=True)
class GenerationOptions(Options):
    """Up to `stop_strings` they are transformers' options of the same names, for which None is the checkpoint's.

    The server translates OpenAI's fields into most of those that are not `served`.
    """

    max_new_tokens: int | None = option(
        integer(1), f"with any reasoning (default: {ANSWER_TOKENS}, or {THINKING_TOKENS} if the model thinks)"
    )
    min_new_tokens: int | None = option(integer(0))
    do_sample: bool | None = option(ON_OR_OFF, "sample, or take the best token")
    temperature: float | None = option(number(zero=True))
    top_k: int | None = option(integer(0))
    top_p: float | None = option(number(1))
    min_p: float | None = option(number(1, zero=True), "sample only tokens this likely beside the best", served=True)
    repetition_penalty: float | None = option(number(), served=True)
    stop_strings: str | Sequence[str] | None = option(
        Kind(_check_stop_strings, {"action": "append", "metavar": "TEXT"}), "end the answer on this; may be repeated"
    )
    presence_penalty: float | None = option(PENALTY, "what a token loses once the answer has it", served=True)
    frequency_penalty: float | None = option(PENALTY, "what it loses for each time", served=True)
    logit_bias: Mapping[Any, float] | None = option(
        Kind(_check_biases, {"type": parse_json, "metavar": "JSON"}),
        """added to these tokens' logits, such as '{"198": -100}'""",
        served=True,
    )
    seed: int | None = option(integer(0, 2**64 - 1), "gives one sampled answer, whatever the drafter")
    ignore_eos: bool = option(SWITCH, "go on to --max-new-tokens", default=False, served=True)
    logprobs: int | None = option(
        integer(0, MAX_LOGPROBS), "in JSON output: each token's log-probability, and the N likeliest"
    )
    json_schema: Any = option(
        Kind(_check_schema, {"type": parse_json, "metavar": "FILE"}),
        "the answer fits this schema: a file, or JSON itself",
    )
    choices: Sequence[str] | None = option(
        Kind(_check_choices, {"type": parse_list, "metavar": "A,B"}),
        "the answer is one of these; quote one that has a comma",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens:
            check_integer("min_new_tokens", self.min_new_tokens or 0, 0, self.max_new_tokens)
        if (self.json_schema is not None) + (self.choices is not None) + self.ignore_eos > 1:
            raise OptionError("give only one of json_schema, choices and ignore_eos")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.choices is not None

    @property
    def biases(self) -> dict[int, float]:
        return {int(token): float(bias) for token, bias in (self.logit_bias or {}).items()}


class GenerationKeywords(TypedDict, total=False):
    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop_strings: str | Sequence[str] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[Any, float] | None
    seed: int | None
    ignore_eos: bool
    logprobs: int | None
    json_schema: Any
    choices: Sequence[str] | None
