"""What a constraint does to a draft: it rules guesses out, which makes the others likelier, and it forces tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parallelvlm.drafting import Draft
from parallelvlm.drafting.history import AnswerHistory
from parallelvlm.engine.constraints.protocol import Constraint

UNLIKELY = 0.05  # each node costs a call of the constraint, so a tree usually ends at this chance
RUNNER_UP = 0.15  # its odds beside the first choice's, in a draft that gives no chances

Odds = dict[int, float]  # by token; what they lack of 1 is the chance of any other token


class Node(NamedTuple):
    path: list[int]  # the answer up to a drafted token
    row: int | None  # that token's row in the drafter's tree, if it has one
    chance: float


def constrain_draft(
    draft: Draft, constraint: Constraint, answer: Sequence[int], history: AnswerHistory, size: int
) -> Draft:
    """Grows the tree again among the allowed tokens, to at most `size` nodes.

    `history` carries the tree on where the drafter's ends. Its guesses are weak in free text, but between JSON's values
    few of them are allowed.
    """
    least_chance = min([UNLIKELY, *(chance / 2 for chance in draft.chances)])  # where rows are cheap, trees reach lower

    def guesses(node: Node) -> Odds:
        recycled = history.successors.odds_after(node.path[-1])
        return _either(_back_off(_drafted(draft, node.row), recycled), history.trigrams.odds_after(node.path))

    def branches(node: Node) -> Iterator[tuple[int, float, Node]]:
        forced = constraint.forced(node.path)
        following = _renormalise(guesses(node), constraint, node.path) if forced is None else {forced: 1.0}
        for token, odds in following.items():
            if (chance := node.chance * odds) > least_chance:
                row = None if node.row is None else draft.child(node.row, token)
                yield token, odds, Node([*node.path, token], row, chance)

    return Draft.grow(Node(list(answer), 0, 1.0), branches, size)


def _drafted(draft: Draft, row: int | None) -> Odds:
    odds: Odds = {}
    for rank, (child, own) in enumerate([] if row is None else draft.children(row)):
        odds.setdefault(draft.tokens[child - 1], own if draft.chances else RUNNER_UP**rank)
    return odds


def _rest(odds: Odds) -> float:
    return max(0.0, 1 - sum(odds.values()))


def _back_off(first: Odds, second: Odds) -> Odds:
    """The other tokens of `second` share the chance that `first` leaves."""
    rest = _rest(first)
    return {token: rest * odds for token, odds in second.items()} | first


def _either(first: Odds, second: Odds) -> Odds:
    """As in `Draft.union`, agreement makes a token likelier. The sum may pass 1."""
    return {token: 1 - (1 - first.get(token, 0.0)) * (1 - second.get(token, 0.0)) for token in first | second}


def _renormalise(odds: Odds, constraint: Constraint, path: Sequence[int]) -> Odds:
    """The odds of the allowed guesses. The tokens that nobody guessed are taken to be allowed as often as these."""
    allowed = {token: odds[token] for token in constraint.allowed_of(path, odds) if odds[token]}
    if not allowed:
        return {}
    total = sum(allowed.values()) + _rest(odds) * len(allowed) / len(odds)
    return {token: own / total for token, own in allowed.items()}
