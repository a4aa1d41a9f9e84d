"""What a constraint has to say, and what that does to a draft."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from parallelvlm.drafting import Draft

Node = tuple[list[int], int | None]  # the answer up to a drafted token, and that token's row in the drafter's tree


class Constraint(Protocol):
    """`answer` is the new tokens so far or a guess at them, in any order of calls. So a rejection needs no undoing."""

    lead: str  # what the tokens spell before the text that was asked for

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        """[vocabulary]: True for each token that may follow. None if `answer` is a guess that has broken the rules."""

    def permits(self, answer: Sequence[int], token: int) -> bool: ...

    def forced(self, answer: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""

    def parse(self, text: str) -> Any:
        """`Answer.parsed`, for an answer that has ended by itself."""


def constrain_draft(draft: Draft, constraint: Constraint, answer: Sequence[int], size: int) -> Draft:
    """Drops the branches that are forbidden, and adds the tokens that are forced, up to `size` in all."""
    least_chance = min(draft.chances, default=0.0) / 2  # the policy has found that much less likely rows do not pay

    def branches(node: Node) -> Iterator[tuple[int, float, Node]]:
        path, row = node
        if (forced := constraint.forced(path)) is not None:
            yield forced, 1.0, ([*path, forced], None if row is None else draft.child(row, forced))
            return
        for child, parent in enumerate(draft.parents, 1):
            if parent == row and constraint.permits(path, token := draft.tokens[child - 1]):
                yield token, draft.odds(child), ([*path, token], child)

    root: Node = (list(answer), 0)
    return Draft.grow(root, branches, size).likelier_than(least_chance)
