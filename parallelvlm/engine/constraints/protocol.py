"""What a constraint has to say."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor


class Constraint(Protocol):
    """`answer` is the new tokens so far or a guess at them, in any order of calls. So a rejection needs no undoing."""

    lead: str  # what the tokens spell before the text that was asked for

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        """[vocabulary]: True for each token that may follow. None if `answer` is a guess that has broken the rules."""

    def allowed_of(self, answer: Sequence[int], tokens: Iterable[int]) -> list[int]:
        """Those of a few tokens that may follow, which is quicker to find than `allowed`."""

    def forced(self, answer: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""

    def parse(self, text: str) -> Any:
        """`Answer.parsed`, for an answer that has ended by itself."""
