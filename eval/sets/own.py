"""The user's own set: `video`, `question`, and optionally options, an answer, `start` and `end`."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError
from parallelvlm.eval.scoring.choice import plain
from parallelvlm.eval.sets.columns import REQUIRED, Columns, choose_columns, find_series
from parallelvlm.eval.sets.sample import (
    CHOICE_TOKENS,
    DIRECTLY,
    LETTERS,
    OPEN_TOKENS,
    Dataset,
    Sample,
    lettered,
    options_inside,
    unlettered,
)
from parallelvlm.options import check_text
from parallelvlm.system.tables import Row, cell_path, cell_text, cell_time_range, read_rows

NUMBER = re.compile(r"\d{1,4}(?:\.0+)?")  # a data frame writes 2.0 in a column that has a blank
PLAIN_COLUMNS = Columns({"options": "options", "answer": "answer"})


class _Question(NamedTuple):
    row: Row
    sample: Sample  # with the answer as the table gives it
    first_number: int | None  # of its options' columns, if they are numbered

    @property
    def by_text(self) -> list[str]:
        """The letters of the options whose text the answer is."""
        answer, choices = self.sample.answer or "", list(zip(LETTERS, self.sample.options, strict=False))
        same = [letter for letter, text in choices if text == answer]
        return same or [letter for letter, text in choices if plain(text) == plain(answer)]

    @property
    def by_number(self) -> list[str]:
        """The letter of the option whose column has the answer's number."""
        if self.first_number is None or not NUMBER.fullmatch(self.sample.answer or ""):
            return []
        index = int(float(self.sample.answer or "")) - self.first_number
        return [LETTERS[index]] if 0 <= index < len(self.sample.options) else []

    @property
    def by_letter(self) -> list[str]:
        choices = dict(zip(LETTERS, self.sample.options, strict=False))
        marked = re.fullmatch(
            r"(?i:(?:option|choice)[ _]?)?\(?([A-Za-z])(?:[.):]\s*(.*))?", self.sample.answer or "", re.DOTALL
        )
        if not marked or (letter := marked[1].upper()) not in choices:
            return []
        return [] if marked[2] and plain(marked[2]) != plain(choices[letter]) else [letter]


def _without_last_blanks(cells: Sequence[Any]) -> list[Any]:
    """A question may have fewer options than the table has room for."""
    filled = [index for index, cell in enumerate(cells) if cell is not None and cell != ""]
    return ["" if cell is None else cell for cell in cells[: max(filled, default=-1) + 1]]


def _listed(given: Any) -> Any:
    """A cell that holds all the options, as a list if it is any form of one."""
    if isinstance(given, str) and given.strip().startswith(("[", "{")):  # as a data frame writes one into a cell
        with suppress(ValueError, SyntaxError, TypeError):
            given = given if re.search(r"['\"]\s+['\"]", given) else ast.literal_eval(given.strip())
    if isinstance(given, dict):  # as in {"A": "a cat", "B": "a dog"}
        by_name = {str(name): text for name, text in given.items()}
        found = [series for series in find_series(by_name) if len(series.names) == len(by_name)]
        return _without_last_blanks([by_name[name] for name in found[0].names]) if found else given
    return given.strip().strip("|").split("|") if isinstance(given, str) else given


def _options(given: Any, where: str) -> tuple[str, ...]:
    if (listed := _listed(given)) is None or listed == []:
        return ()
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(LETTERS):
        raise OptionError(f"{where}: options must be a list of 2 to 26, or separated by |; got {given!r:.60}")
    options = [cell_text(option, "an option", where) for option in listed]
    if not all(options):
        raise OptionError(f"{where}: an option is empty, option {LETTERS[options.index('')]}")
    return unlettered(options)


def _question(row: Row, columns: Columns, folder: Path) -> _Question:
    video, question = (cell_text(row.cells[name], name, row.where) for name in REQUIRED)
    cells = {name: row.cells.get(column) for name, column in columns.named.items()}
    given, answer, first_number = cells.get("options"), cells.get("answer"), None
    if given is None and columns.series:
        given = _without_last_blanks([row.cells.get(name) for name in columns.series.names])
        first_number = columns.series.first_number if given else None
    options, inside = _options(given, row.where), options_inside(question)
    prompt = question if options in ((), inside) else f"{question}\n{lettered(options)}\n{DIRECTLY}"
    check_text(f"{row.where}: the question", prompt)
    options = options or inside
    answer = None if answer is None else cell_text(answer, columns.named["answer"], row.where)
    tokens, stretch = CHOICE_TOKENS if options else OPEN_TOKENS, cell_time_range(row, columns.named)
    sample = Sample(video, cell_path(folder, video), prompt, options, answer, {}, tokens, stretch=stretch)
    return _Question(row, sample, first_number)


def _letter(question: _Question, columns: Columns, numbers: bool, texts: bool) -> str:
    """`numbers` and `texts` say whether this table has answers that can only be such."""
    (row, sample, first_number), by_text, by_number = question, question.by_text, question.by_number
    if by_text and by_number and numbers != texts:
        by_text, by_number = ([], by_number) if numbers else (by_text, [])
    by_column = []  # an answer may be the name of its column, as in "a2"
    if first_number is not None and columns.series:
        names = zip(LETTERS[: len(sample.options)], columns.series.names, strict=False)
        by_column = [
            letter for letter, name in names if name == (sample.answer or "").casefold() and not name.isdecimal()
        ]
    if len(meant := sorted({*by_text, *by_number, *by_column, *question.by_letter})) == 1:
        return meant[0]
    column = columns.named["answer"]
    subject = f"{row.where}: the answer {sample.answer!r}" + f" in the column {column}" * (column != "answer")
    if meant:
        example = f"({meant[0]}) {sample.options[LETTERS.index(meant[0])]}"
        raise OptionError(f"{subject} could be option {' or '.join(meant)}; give letter and text, as in {example}")
    hint = "give a letter or an option's text"
    if NUMBER.fullmatch(sample.answer or "") and first_number is None:
        hint = f"a number could count from 0 or from 1, so {hint}, or put the options in columns a0, a1 or a1, a2"
    elif first_number is not None:
        hint += f", or its column's number, from {first_number} to {first_number + len(sample.options) - 1}"
    raise OptionError(f"{subject} is none of the options; {hint}")


def _benchmark(rows: Sequence[Row], columns: Columns, folder: Path) -> Dataset:
    questions = [_question(row, columns, folder) for row in rows]
    choices = {number: each for number, each in enumerate(questions) if each.sample.options and each.sample.answer}
    numbers = any(each.by_number and not each.by_text for each in choices.values())
    texts = any(each.by_text and not each.by_number for each in choices.values())
    samples = [question.sample for question in questions]
    for number, question in choices.items():
        samples[number] = replace(question.sample, answer=_letter(question, columns, numbers, texts))
    return Dataset(samples)


def read_own(path: Path) -> Dataset:
    rows = read_rows(path, REQUIRED)
    return _benchmark(rows, choose_columns(path, rows), path.parent)


def read_plain_columns(path: Path) -> Dataset:
    """Reads only `video`, `question`, `options` and `answer`, as was done for a ledger that has no digests."""
    return _benchmark(read_rows(path, REQUIRED), PLAIN_COLUMNS, path.parent)
