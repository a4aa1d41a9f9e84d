"""The `lookup` drafter: what followed the same words before is likely to follow again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter
from parallelvlm.models import Vlm

CHANCES = (0.0, 0.2, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85)  # that a match of this many tokens goes on; a prior
OCCURRENCES = 24  # only the latest are looked at
GAP = -1  # in place of a run of visual placeholders: it matches nothing and is never proposed

Matches = list[tuple[int, int]]  # where the text goes on after each match, and the match's length


class LookupDrafter(Drafter):
    name, sees_video = "lookup", False

    @classmethod
    def shared_model(cls, target: Vlm, loaded: None) -> Sequence[int]:
        return target.family.placeholder_ids

    def __init__(self, placeholder_ids: Sequence[int], context: DraftContext | None = None) -> None:
        self._placeholders, self._text = set(placeholder_ids), [GAP]
        self._places: dict[int, list[int]] = defaultdict(list)
        self.commit(context.ids if context else ())

    def commit(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token not in self._placeholders:
                self._places[token].append(len(self._text))
                self._text.append(token)
            elif self._text[-1] != GAP:
                self._text.append(GAP)

    def propose(self, size: int) -> Draft:
        earlier = self._places[self._text[-1]][-OCCURRENCES - 1 : -1]
        return Draft.grow([(place + 1, self._match_length(place)) for place in earlier], self._branches, size)

    def _match_length(self, place: int) -> int:
        length = 1
        while length < len(CHANCES) - 1 and GAP != self._text[place - length] == self._text[-1 - length]:
            length += 1
        return length

    def _branches(self, matches: Matches) -> Iterator[tuple[int, float, Matches]]:
        """The longest match sets the chance that any goes on. The next tokens share it, by length of match."""
        votes: dict[int, float] = defaultdict(float)
        onward: dict[int, Matches] = defaultdict(list)
        for place, length in matches:
            if place < len(self._text) and (token := self._text[place]) != GAP:
                votes[token] += 4**length
                onward[token].append((place + 1, min(length + 1, len(CHANCES) - 1)))
        chance, total = CHANCES[max((length for _, length in matches), default=0)], sum(votes.values())
        return ((token, chance * votes[token] / total, onward[token]) for token in votes)
