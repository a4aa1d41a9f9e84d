"""JSON that fits a schema, on llguidance."""

import json
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.models import Vlm
from parallelvlm.runtime.prompt import shared_prefix

# Between two of JSON's tokens. Denied the line break that it expects after `[`, a model closes the list or fills it
# with junk. Given no bound, a small one may write nothing but whitespace.
WHITESPACE = r" |\n[ \t]{0,20}"
# llguidance's options. They replace a schema's own, which could loosen the rules.
GUIDANCE = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
LIMITS = LLParserLimits(verbose_errors=False)
MAX_DEPTH = 1000  # with references followed. At a few thousand, llguidance overflows its stack and ends the process
_TOKENIZERS: WeakKeyDictionary[Vlm, dict[tuple[int, ...], LLTokenizer]] = WeakKeyDictionary()  # each takes a second


def tokenizer_for(target: Vlm, eos: Sequence[int]) -> LLTokenizer:
    made = _TOKENIZERS.setdefault(target, {})
    if tuple(eos) not in made:
        size = max(target.stack.vocabulary, len(target.tokenizer))
        made[tuple(eos)] = from_tokenizer(target.tokenizer, size, list(eos))
    return made[tuple(eos)]


def _schema_of(model: Any) -> dict[str, Any]:
    """A pydantic model would drop any other keys, so writing them would only use up tokens."""
    schema: dict[str, Any] = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def leaves(value: Any, key: object = None, depth: int = 0) -> Iterator[tuple[object, Any, int]]:
    """Each plain value, with its key and its depth."""
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, name, depth + 1)
    else:
        yield key, value, depth


def _unenforceable(schema: dict[str, Any]) -> str | None:
    """What llguidance would accept and then break, or crash on."""
    if isinstance(schema.get("schema"), dict) and "type" not in schema:
        return 'it has no "type"; give what is under its key "schema"'
    references: dict[object, int] = {}
    for key, value, depth in leaves(schema):
        if key == "$ref":
            references[value] = max(depth, references.get(value, 0))
        if isinstance(value, int) and abs(value) > 2**53:
            return "it has an integer past 2^53, which would be rounded"
    if sum(references.values()) > MAX_DEPTH:  # a chain of references passes each target once
        return f"its {len(references):,} references could nest more than {MAX_DEPTH:,} deep"
    return None


def compiled(name: str, grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # some faults show only now
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise OptionError(f"{name} cannot be enforced: {' '.join(problem.split())[:300]}")
    return matcher


def checked(name: str, schema: Any, tokenizer: LLTokenizer) -> tuple[str, LLMatcher]:
    """A schema as a part of a Lark grammar, and its own matcher. Text before it would hide some of its faults."""
    try:
        schema = schema if isinstance(schema, dict) else _schema_of(schema)
        text = json.dumps(schema | GUIDANCE, allow_nan=False)
        grammar, problem = LLMatcher.grammar_from_json_schema(text), _unenforceable(schema)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"{name} is not a JSON schema: {first_line(error)}") from error
    if problem:
        raise OptionError(f"{name} cannot be enforced: {problem}")
    return f"%json {text}", compiled(name, grammar, tokenizer)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class Grammar:
    """A `Constraint` on a matcher, which is rolled back and forth between the answers that it is asked about."""

    def __init__(self, name: str, matcher: LLMatcher, lead: str, eos: Sequence[int], vocabulary: int) -> None:
        self.lead, self._name, self._matcher = lead, name, matcher
        self._eos, self._vocabulary = list(eos), vocabulary
        self._consumed: list[int] = []
        self._lock = threading.Lock()  # an overlapped drafter asks from its own thread

    def _go_to(self, answer: Sequence[int]) -> bool:
        """Puts the matcher after `answer`. False if that breaks the rules, or has ended."""
        if answer and answer[-1] in self._eos:
            return False
        common = shared_prefix(self._consumed, answer)
        self._matcher.rollback(len(self._consumed) - common)
        del self._consumed[common:]
        for token in answer[common:]:
            if token in self._eos or not self._matcher.validate_tokens([token]):
                break
            self._matcher.consume_token(token)
            self._consumed.append(token)
        self._check()
        return len(self._consumed) == len(answer)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ParallelVLMError(
                f"{self._name} is too complex to enforce: {self._matcher.get_error().splitlines()[0]}"
            )

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        with self._lock:
            if not self._go_to(answer):
                return None
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
        return torch.from_numpy(np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool))

    def allowed_of(self, answer: Sequence[int], tokens: Iterable[int]) -> list[int]:
        with self._lock:
            return list(filter(self._may_follow, tokens)) if self._go_to(answer) else []

    def _may_follow(self, token: int) -> bool:
        if token in self._eos:
            return self._matcher.is_accepting()
        return token < self._vocabulary and bool(self._matcher.validate_tokens([token]))

    def forced(self, answer: Sequence[int]) -> int | None:
        with self._lock:
            if not self._go_to(answer):
                return None
            if self._matcher.is_stopped():
                return self._eos[0] if len(self._eos) == 1 else None
            return next(iter(self._matcher.compute_ff_tokens()), None)

    def parse(self, text: str) -> Any:
        return None


class JsonSchema(Grammar):
    def __init__(self, schema: Any, target: Vlm, eos: Sequence[int]) -> None:
        """`schema` is a dict or a pydantic model."""
        lead, tokenizer = target.template.answer_lead(), tokenizer_for(target, eos)
        value, matcher = checked("json_schema", schema, tokenizer)
        if lead:
            matcher = compiled("json_schema", LLMatcher.grammar_from_lark(f"start: {literal(lead)} {value}"), tokenizer)
        super().__init__("json_schema", matcher, lead, eos, target.stack.vocabulary)
        self._model = None if isinstance(schema, dict) else schema

    def parse(self, text: str) -> Any:
        try:
            return self._model.model_validate_json(text) if self._model else json.loads(text)
        except (ValueError, RecursionError) as error:  # a model's own validators are no part of its schema
            warnings.warn(f"the answer fits the schema, but cannot be parsed: {first_line(error)}", stacklevel=2)
            return None
