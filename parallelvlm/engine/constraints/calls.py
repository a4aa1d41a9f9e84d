"""An answer that may have calls to tools, each between the model's own tags."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm.engine.constraints.protocol import Constraint
from parallelvlm.models.tool_calls import Calling


class OneOf(NamedTuple):
    """The part of a `Constraint` that says what follows, where that is any of some tokens."""

    tokens: Tensor  # [vocabulary]: True for each
    only: int | None = None

    def allowed(self, _: Sequence[int]) -> Tensor | None:
        return self.tokens

    def allowed_of(self, _: Sequence[int], tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token < len(self.tokens) and self.tokens[token]]

    def forced(self, _: Sequence[int]) -> int | None:
        return self.only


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
        self._options, self._opening, self._closing = calling.options, calling.tags.opening, calling.tags.closing
        self._vocabulary, anything = vocabulary, OneOf(torch.ones(vocabulary, dtype=torch.bool))
        self._text, self._opens = text, self._one_of([self._opening])
        self._before_calls = self._opens if self._options.is_required else text or anything
        self._within_call = call or anything
        self._after_call = self._one_of([*eos, newline] if self._options.allows_several else eos)

    def _one_of(self, tokens: Sequence[int]) -> OneOf:
        allowed = torch.zeros(self._vocabulary, dtype=torch.bool).index_fill_(0, torch.tensor(tokens), True)
        return OneOf(allowed, tokens[0] if len(tokens) == 1 else None)

    def _rule(self, answer: Sequence[int]) -> tuple[Constraint | OneOf, Sequence[int]]:
        """What holds at the end of `answer`, with the part of it that this has held for."""
        if self._opening not in answer:
            return self._before_calls, answer
        last = answer[len(answer) - answer[::-1].index(self._opening) :]
        if self._closing not in last:
            return self._within_call, last
        return self._after_call if last[-1] == self._closing else self._opens, ()

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        rule, part = self._rule(answer)
        allowed = rule.allowed(part)
        return allowed if answer or allowed is None else allowed | self._opens.tokens

    def allowed_of(self, answer: Sequence[int], tokens: Iterable[int]) -> list[int]:
        rule, part = self._rule(answer)
        return rule.allowed_of(part, tokens)

    def forced(self, answer: Sequence[int]) -> int | None:
        rule, part = self._rule(answer)
        return rule.forced(part) if answer else None

    def parse(self, text: str) -> Any:
        return self._text.parse(text) if self._text and text else None
