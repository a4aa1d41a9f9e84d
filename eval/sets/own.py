"""The user's own set: `video`, `question`, and optionally `options` and `answer`."""

import ast
import re
from contextlib import suppress
from pathlib import Path

from parallelvlm.errors import OptionError
from parallelvlm.eval.scoring.choice import plain
from parallelvlm.eval.sets.sample import (
    CHOICE_TOKENS,
    DIRECTLY,
    LETTERS,
    OPEN_TOKENS,
    Benchmark,
    Sample,
    lettered,
    options_inside,
    unlettered,
)
from parallelvlm.options import check_text
from parallelvlm.rows import Row, cell_path, cell_text, read_rows, warn_of_misspelt_columns

REQUIRED, OPTIONAL = ("video", "question"), ("options", "answer")
OTHER_NAMES = {"choices": "options", "candidates": "options", "label": "answer", "solution": "answer"}


def _options(row: Row) -> tuple[str, ...]:
    given = row.cells.get("options")
    if isinstance(given, str) and given.strip().startswith("["):  # a list, as a data frame writes one into a cell
        with suppress(ValueError, SyntaxError, TypeError):
            given = given if re.search(r"['\"]\s+['\"]", given) else ast.literal_eval(given.strip())
    if isinstance(given, str):
        given = given.strip().strip("|").split("|")
    if given is None or given == []:
        return ()
    if not isinstance(given, list) or not 2 <= len(given) <= len(LETTERS):
        raise OptionError(
            f"{row.where}: options must be a list of 2 to 26, or separated by |; got {row.cells['options']!r:.60}"
        )
    options = [cell_text(option, "an option", row.where) for option in given]
    if not all(options):
        raise OptionError(f"{row.where}: an option is empty")
    return unlettered(options)


def _letter(answer: str, options: tuple[str, ...], where: str) -> str:
    choices = dict(zip(LETTERS, options, strict=False))
    by_text = [letter for letter, text in choices.items() if text == answer]
    by_text = by_text or [letter for letter, text in choices.items() if plain(text) == plain(answer)]
    marked = re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer, re.DOTALL)
    by_letter = [marked[1].upper()] if marked and marked[1].upper() in choices else []
    if marked and marked[2] and by_letter and plain(marked[2]) != plain(choices[by_letter[0]]):
        by_letter = []
    if len(meant := sorted({*by_text, *by_letter})) == 1:
        return meant[0]
    if meant:
        raise OptionError(
            f"{where}: the answer {answer!r} could be option {' or '.join(meant)};"
            f" give letter and text, as in ({meant[0]}) {choices[meant[0]]}"
        )
    hint = "a number could count from 0 or from 1, so give" if answer.isdecimal() else "give"
    raise OptionError(f"{where}: the answer {answer!r} is none of the options; {hint} a letter or an option's text")


def _sample(row: Row, folder: Path) -> Sample:
    video, question = (cell_text(row.cells[name], name, row.where) for name in REQUIRED)
    options, answer = _options(row), row.cells.get("answer")
    inside = options_inside(question)
    prompt = question if options in ((), inside) else f"{question}\n{lettered(options)}\n{DIRECTLY}"
    check_text(f"{row.where}: the question", prompt)
    options = options or inside
    if answer is not None:
        answer = cell_text(answer, "answer", row.where)
        answer = _letter(answer, options, row.where) if options else answer
    return Sample(
        video, cell_path(folder, video), prompt, options, answer, {}, CHOICE_TOKENS if options else OPEN_TOKENS
    )


def read_own(path: Path) -> Benchmark:
    rows = read_rows(path, REQUIRED, OPTIONAL)
    warn_of_misspelt_columns(path, rows, REQUIRED, OPTIONAL, OTHER_NAMES)
    return Benchmark([_sample(row, path.parent) for row in rows])
