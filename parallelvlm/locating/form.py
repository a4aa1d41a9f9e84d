"""A shape as a form to fill in: fixed punctuation, and blanks that take only the digits of a number in range."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from parallelvlm.drafting import Draft
from parallelvlm.drafting.costs import RowBudget
from parallelvlm.engine.sampling import Sampler
from parallelvlm.errors import ParallelVLMError
from parallelvlm.locating.notation import Notation
from parallelvlm.locating.shapes import BOX, Shape
from parallelvlm.models.template import Template


class Cursor(NamedTuple):
    numbers: tuple[int, ...]  # of the blanks before this one
    candidates: Sequence[int]  # what this one can still become
    written: int = 0  # tokens of it, and then of the punctuation after it


class Form:
    def __init__(self, template: Template, notation: Notation, shape: Shape) -> None:
        self._notation, self._shape = notation, shape
        digits = {digit: template.text_ids(digit) for digit in "0123456789"}
        if any(len(ids) != 1 for ids in digits.values()):
            raise ParallelVLMError("locating needs a tokenizer that has a token for each digit")
        numbers = range(max(notation.extents) + 1)
        self._spellings = [[digits[digit][0] for digit in notation.spell(number)] for number in numbers]
        opening, *pieces = notation.pieces(shape)
        self.opening, self._pieces = template.answer_ids(opening), list(map(template.text_ids, pieces))
        self.longest = sum(len(self._spellings[-1]) + len(piece) for piece in self._pieces)
        self.fill({})

    def fill(self, known: Mapping[int, int]) -> None:
        """These blanks, which are not all of them, take these numbers and no other."""
        self._known, self._last_free = known, max(set(range(self._shape.coordinates)) - known.keys())
        self.start = self._blank(())

    def _blank(self, numbers: tuple[int, ...]) -> Cursor:
        index = len(numbers)
        if index in self._known:
            return Cursor(numbers, [self._known[index]])
        low, high = 0, self._notation.largest(index % self._shape.dimensions)
        if self._shape == BOX and index < 2:  # the other corner lies right of this one, and below
            high = max(self._known.get(index + 2, high) - 1, 0)
        elif self._shape == BOX:
            low = min(numbers[index - 2] + 1, high)
        return Cursor(numbers, range(low, high + 1))

    def choices(self, cursor: Cursor) -> dict[int, list[int]]:
        """Each legal next token, with the candidates that it leaves."""
        piece, choices = self._pieces[len(cursor.numbers)], dict[int, list[int]]()
        for number in cursor.candidates:
            choices.setdefault((self._spellings[number] + piece)[cursor.written], []).append(number)
        return choices

    def after(self, cursor: Cursor, left: list[int]) -> Cursor:
        """One token on. No spelling with its punctuation begins another, so one that is complete is the only one."""
        written, index = cursor.written + 1, len(cursor.numbers)
        if index < self._last_free and written == len(self._spellings[left[0]]) + len(self._pieces[index]):
            return self._blank((*cursor.numbers, left[0]))
        return Cursor(cursor.numbers, left, written)

    def numbers(self, cursor: Cursor) -> list[int] | None:
        """Every blank's, once no choice is left. What would follow needs no pass."""
        if len(cursor.numbers) < self._last_free or len(cursor.candidates) > 1:
            return None
        later = range(len(cursor.numbers) + 1, self._shape.coordinates)
        return [*cursor.numbers, cursor.candidates[0], *(self._known[index] for index in later)]

    def forced(self, cursor: Cursor, most: int) -> list[int]:
        """The tokens up to the next choice."""
        tokens: list[int] = []
        while len(tokens) < most and not self.numbers(cursor) and len(choices := self.choices(cursor)) == 1:
            ((token, left),) = choices.items()
            tokens.append(token)
            cursor = self.after(cursor, left)
        return tokens


class ConstrainedSampler:
    """Fills in a form, as both a request's picker and its proposer. Its drafts are forced, so none is ever rejected."""

    def __init__(self, form: Form, sampler: Sampler, drafts: bool) -> None:
        self._form, self._sampler, self._cursor = form, sampler, form.start
        self._drafts, self.max_new_tokens = drafts, form.longest

    @property
    def numbers(self) -> list[int] | None:
        return self._form.numbers(self._cursor)

    def pick(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, float]:
        """The target's best legal token. The engine emits every pick, so the cursor moves on."""
        choices = self._form.choices(self._cursor)
        legal = sorted(choices)
        token = legal[int(self._sampler.scores(logits, answer)[legal].argmax()) if len(legal) > 1 else 0]
        self._cursor = self._form.after(self._cursor, choices[token])
        return token, 0.0

    def finish_reason(self, answer: Sequence[int]) -> str | None:
        return "stop" if self.numbers else None

    def propose(self, room: int, budget: RowBudget) -> Draft:
        return Draft.chain(self._form.forced(self._cursor, min(room, budget.draft_size) * self._drafts))

    def commit(self, tokens: Sequence[int], rows: int, seconds: float) -> None:
        """`pick` has seen them."""
