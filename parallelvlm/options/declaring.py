"""How an option is declared: its default, the kind of value that it takes, its flag and its field in the server."""

import csv
import json
import math
import re
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from parallelvlm.errors import OptionError, PromptTooLong, first_line, system_reason

MAX_TEXT = 2_000_000  # characters: more than any supported context holds, and still quick to tokenise
TIME_PATTERN = re.compile(r"\d{1,9}(:[0-5]?\d){0,2}(\.\d*)?|\.\d+")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise OptionError(f"{name} must be a whole number {bounds}; got {value!r}")


def check_number(name: str, value: object, high: float = math.inf, *, zero: bool = False) -> None:
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
    if not (math.isfinite(number) and 0 <= number <= high and (zero or number > 0)):
        bounds = ("of at least 0" if zero else "above 0") + ("" if high == math.inf else f" and at most {high}")
        raise OptionError(f"{name} must be a number {bounds}; got {value!r}")


def check_signed(name: str, value: Any, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) <= most:  # type: ignore[operator]
        raise OptionError(f"{name} must be a number from -{most} to {most}; got {value!r:.60}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value.strip():
        raise OptionError(f"{name} must be a string with some text in it; got {value!r:.60}")
    if len(value) > MAX_TEXT:
        raise PromptTooLong(f"{name} has {len(value):,} characters; the limit is {MAX_TEXT:,}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise OptionError(f"{name} is not valid Unicode; is the terminal's encoding UTF-8?") from None


def check_type(name: str, value: object, types: Any, wanted: str) -> None:
    """The value is not shown, since it may be a secret."""
    if not isinstance(value, types):
        raise OptionError(f"{name} must be {wanted}, not {type(value).__name__}")


def check_json_object(name: str, value: object) -> None:
    check_type(name, value, dict, "a dict")
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} can hold only what JSON can: {first_line(error)}") from error
    check_text(name, text)


def check_keywords(given: Mapping[str, Any], keywords: type) -> None:
    """Refuses at run time the names that a type checker refuses. `keywords` is the call's `TypedDict`."""
    known = list(keywords.__annotations__)
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, 1, 0.75)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise OptionError(f"{name} is not supported; {hint}")


def seconds(name: str, value: float | str) -> float:
    if not isinstance(value, str):
        check_number(name, value, zero=True)
        return float(value)
    if not TIME_PATTERN.fullmatch(value.strip()):
        raise OptionError(f"{name} must be seconds, or a time such as 1:30 or 1:02:03.5; got {value!r}")
    return float(sum(float(part) * 60**place for place, part in enumerate(reversed(value.split(":")))))


def parse_json(given: str) -> Any:
    """A flag's value: a JSON object, or the path of a file that has one."""
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes())
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {given}: {system_reason(error)}") from error
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"it is not JSON: {first_line(error)}") from error


def parse_list(given: str) -> list[str]:
    """A flag's value: items with commas between them, quoted as in CSV."""
    return [item.strip() for row in csv.reader(given.splitlines(), skipinitialspace=True) for item in row]


class Kind(NamedTuple):
    """The values that an option takes."""

    check: Callable[[str, Any], object]  # takes the option's name and a value, and raises an `OptionError`
    flag: Mapping[str, Any] | None = None  # the arguments of argparse's `add_argument`; None if it has no flag
    plain: type | None = None  # what a value is converted to, since NumPy's numbers would overflow


def integer(low: int, high: float = math.inf) -> Kind:
    return Kind(partial(check_integer, low=low, high=high), {"type": int, "metavar": "N"}, int)


def number(high: float = math.inf, *, zero: bool = False) -> Kind:
    """Above 0, or with `zero` also 0."""
    return Kind(partial(check_number, high=high, zero=zero), {"type": float, "metavar": "X"}, float)


def one_of(choices: Sequence[str]) -> Kind:
    return Kind(partial(check_choice, choices=choices), {"choices": choices})


def instance_of(types: Any, wanted: str, **flag: Any) -> Kind:
    return Kind(partial(check_type, types=types, wanted=wanted), flag)


SWITCH = instance_of(bool, "True or False", action="store_true")
ON_OR_OFF = instance_of(bool, "True or False", action=BooleanOptionalAction)  # for an option whose default is None
TIME = Kind(seconds, {"metavar": "TIME"})


class Declaration(NamedTuple):
    default: Any
    kind: Kind
    help: str
    served: bool
    annotation: Any


def option(kind: Kind, help: str = "", *, default: Any = None, served: bool = False, secret: bool = False) -> Any:
    """A field of an `Options` class. `help` is its flag's, and `served` lets the server's clients set it by name."""
    return field(default=default, repr=not secret, metadata={"kind": kind, "help": help, "served": served})


SomeOptions = TypeVar("SomeOptions", bound="Options")


@dataclass(frozen=True)
class Options:
    """Checks each declared field as it is made. None passes wherever it is the default."""

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            value = getattr(self, name)
            if value is None and declared.default is None:
                continue
            declared.kind.check(name, value)
            if declared.kind.plain:
                object.__setattr__(self, name, declared.kind.plain(value))

    @classmethod
    def among(cls: type[SomeOptions], keywords: Mapping[str, Any]) -> SomeOptions:
        """From those of a call's keywords that are this class's."""
        return cls(**{each.name: keywords[each.name] for each in fields(cls) if each.name in keywords})


def declarations(options: type[Options]) -> dict[str, Declaration]:
    """The fields that were made with `option`, by name."""
    declared = (each for each in fields(options) if each.metadata)
    return {each.name: Declaration(each.default, annotation=each.type, **each.metadata) for each in declared}
