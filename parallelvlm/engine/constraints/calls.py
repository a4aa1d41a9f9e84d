"""An answer that may have calls to tools, each between the model's own tags."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from parallelvlm.engine.constraints.protocol import Constraint
from parallelvlm.models.tool_calls import Calling


class BetweenTags:
    """It is text and then calls, or only calls if one is required. A `text` constraint makes it either of the two."""

    lead = ""

    def __init__(
        self,
        calling: Calling,
        call: Constraint | None,
        text: Constraint | None,
        newline: int,
        eos: Sequence[int],
        vocabulary: int,
    ) -> None:
        """`call` holds from an opening tag on, and ends with the closing one. None leaves a call or the text free."""
        assert calling.tags
        self._options, (self._opening, self._closing) = calling.options, calling.tags
        self._call, self._text, self._newline, self._eos = call, text, newline, list(eos)
        self._anything = torch.ones(vocabulary, dtype=torch.bool)

    def _rule(self, answer: Sequence[int]) -> tuple[Constraint, Sequence[int]] | list[int] | None:
        """A constraint with its part of the answer, or the tokens that may follow, or None if any may."""
        if self._opening not in answer:
            if self._options.is_required:
                return [] if answer else [self._opening]
            return (self._text, answer) if self._text else None
        last = answer[len(answer) - answer[::-1].index(self._opening) :]
        if self._closing not in last:
            return (self._call, last) if self._call else None
        after = list(last[last.index(self._closing) + 1 :])
        if after:
            return [self._opening] if after == [self._newline] else []
        return [*self._eos, self._newline] if self._options.allows_several else self._eos

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        if (rule := self._rule(answer)) is None:
            return self._anything
        if isinstance(rule, list):
            return self._only(rule) if rule else None
        allowed = rule[0].allowed(rule[1])
        return allowed if answer or allowed is None else allowed | self._only([self._opening])

    def _only(self, tokens: list[int]) -> Tensor:
        return torch.zeros_like(self._anything).index_fill_(0, torch.tensor(tokens), True)

    def allowed_of(self, answer: Sequence[int], tokens: Iterable[int]) -> list[int]:
        if isinstance(rule := self._rule(answer), tuple) and answer:
            return rule[0].allowed_of(rule[1], tokens)
        allowed = self.allowed(answer)
        return [token for token in tokens if allowed is not None and token < len(allowed) and allowed[token]]

    def forced(self, answer: Sequence[int]) -> int | None:
        if isinstance(rule := self._rule(answer), tuple):
            return rule[0].forced(rule[1]) if answer else None
        return rule[0] if rule and len(rule) == 1 else None

    def parse(self, text: str) -> Any:
        return self._text.parse(text) if self._text and text else None
