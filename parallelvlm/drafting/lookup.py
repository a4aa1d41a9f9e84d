"""The `lookup` drafter: what followed the same words before is likely to follow again.

It has two sources: earlier matches in this conversation, and token recycling, which lasts from answer to answer.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter
from parallelvlm.drafting.recycling import SuccessorTable, likeliest
from parallelvlm.models import Vlm
from parallelvlm.runtime import ops

CHANCES = (0.0, 0.2, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85)  # that a match of this many tokens goes on; a prior
OCCURRENCES = 24  # only the latest are looked at
GAP = -1  # in place of a run of visual placeholders: it matches nothing and is never proposed

Matches = list[tuple[int, int]]  # where the text goes on after each match, and the match's length
Node = tuple[int, Matches]  # a token, and the matches that end with it


class LookupDrafter(Drafter):
    name, sees_video = "lookup", False

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> Sequence[int]:
        return target.family.placeholder_ids

    def __init__(self, placeholder_ids: Sequence[int], context: DraftContext | None = None) -> None:
        self._placeholders, self._text = set(placeholder_ids), [GAP]
        self._places: dict[int, list[int]] = defaultdict(list)
        self.successors = context.history.successors if context else SuccessorTable()
        self._arriving: tuple[Sequence[int], ops.AsyncHostCopy] | None = None  # a pass that was on a GPU
        if context and context.prediction:  # as if it had followed this prompt once before
            self.commit([*context.ids[-len(CHANCES) :], *context.prediction])
            self._text.append(GAP)
        self.commit(context.ids if context else ())

    def commit(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token not in self._placeholders:
                self._places[token].append(len(self._text))
                self._text.append(token)
            elif self._text[-1] != GAP:
                self._text.append(GAP)

    def scored(self, tokens: Sequence[int], logits: Tensor) -> None:
        if logits.is_cpu:
            self.successors.learn(tokens, *likeliest(logits))
            return
        earlier, self._arriving = self._arriving, (tokens, ops.AsyncHostCopy(*likeliest(logits)))
        if earlier:  # it has arrived with this pass's picks, so there is no further wait
            self.successors.learn(earlier[0], *earlier[1].open())

    def propose(self, size: int) -> Draft:
        return self.propose_after((), size)

    def propose_after(self, guess: Sequence[int], size: int) -> Draft:
        """Proposes a draft as if `guess` had been committed too."""
        self._text += guess
        try:
            earlier = self._places[self._text[-1]][-OCCURRENCES - 1 : None if guess else -1]
            matches = [(place + 1, self._match_length(place)) for place in earlier]
            return Draft.grow((self._text[-1], matches), self._branches, size)
        finally:
            del self._text[len(self._text) - len(guess) :]

    def _match_length(self, place: int) -> int:
        length = 1
        while length < len(CHANCES) - 1 and GAP != self._text[place - length] == self._text[-1 - length]:
            length += 1
        return length

    def _branches(self, node: Node) -> Iterator[tuple[int, float, Node]]:
        """The longest match sets the chance that any goes on. The next tokens share it, by length of match."""
        last, matches = node
        votes: dict[int, float] = defaultdict(float)
        onward: dict[int, Matches] = defaultdict(list)
        for place, length in matches:
            if place < len(self._text) and (token := self._text[place]) != GAP:
                votes[token] += 4**length
                onward[token].append((place + 1, min(length + 1, len(CHANCES) - 1)))
        chance, total = CHANCES[max((length for _, length in matches), default=0)], sum(votes.values())
        odds = {token: (1 - chance) * own for token, own in self.successors.odds_after(last).items()}
        for token, vote in votes.items():
            odds[token] = odds.get(token, 0.0) + chance * vote / total
        return ((token, own, (token, onward[token])) for token, own in odds.items())
