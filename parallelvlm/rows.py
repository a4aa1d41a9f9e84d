"""Rows of a table as people save one: CSV, JSON Lines, JSON or Parquet. The content decides which, and not the name."""

import codecs
import csv
import io
import json
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError, first_line

DELIMITERS = ",;\t"
NOT_SPACE, JSON_START = re.compile(r"\S"), re.compile(r'\s*(\{|\[\s*[\]\[{"\d])')
TITLE_ROWS = 20  # the header is looked for this far down


class Row(NamedTuple):
    where: str  # for messages
    cells: dict[str, Any]  # by name in lower case


def _key(name: object) -> str:
    return str(name).strip().lstrip("\ufeff").casefold()


def _is_blank(value: object) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def _row(where: str, pairs: Iterable[tuple[object, Any]], wanted: Sequence[str]) -> Row:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if _key(name) in cells and _key(name) in wanted:
            raise OptionError(f"{where}: two columns are called {_key(name)}; remove one")
        cells[_key(name)] = None if _is_blank(value) else value
    return Row(where, cells)


def _decode(data: bytes, path: Path) -> str:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        if b"\0" not in data:
            try:
                return data.decode("utf-8-sig")
            except UnicodeDecodeError:
                return data.decode("cp1252")  # a spreadsheet's default on Windows
    except UnicodeDecodeError:
        pass
    kind = (
        "a workbook or an archive"
        if data.startswith((b"PK", b"\xd0\xcf", b"\x1f\x8b"))
        else "not text in a known encoding"
    )
    raise OptionError(f"{path} is {kind}; save the table as CSV in UTF-8, JSON Lines, JSON or Parquet")


def _delimited(text: str, path: Path, required: Sequence[str], wanted: Sequence[str]) -> list[Row]:
    lines = list(io.StringIO(text, newline=""))
    for skipped, line in enumerate(lines[:TITLE_ROWS]):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if set(required) <= set(map(_key, header)):
                return _records(lines, skipped + 1, delimiter, header, path, wanted)
    if path.suffix.lower() in (".json", ".jsonl"):
        raise OptionError(f"{path} is not valid JSON: it starts with {text.lstrip()[:20]!r}")
    raise OptionError(f"{path} has no header row with the columns {' and '.join(required)}")


def _records(
    lines: list[str], first: int, delimiter: str, header: list[str], path: Path, wanted: Sequence[str]
) -> list[Row]:
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    width, rows, line = max(index for index, name in enumerate(header) if name.strip()) + 1, [], first + 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", first + reader.line_num + 1
            if any(cell.strip() for cell in cells[width:]):
                raise OptionError(
                    f"{where}: more cells than the header has; put quotes around text that holds {delimiter!r}"
                )
            if list(map(_key, cells)) != list(map(_key, header)):  # as where two files were joined
                rows.append(_row(where, zip(header, cells, strict=False), wanted))
    except csv.Error as error:
        raise OptionError(f"{path}, line {line}: a quote is not closed, or text follows one ({error})") from error
    return rows


def _json_items(text: str, path: Path, required: Sequence[str]) -> list[tuple[str, Any]]:
    decoder, values, line, start, end = json.JSONDecoder(), [], 1, 0, 0
    try:
        while found := NOT_SPACE.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            value, end = decoder.raw_decode(text, start)
            values.append((f"{path}, line {line}", value))
    except json.JSONDecodeError as error:
        raise OptionError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    whole = values[0][1]
    if len(values) == 1 and isinstance(whole, dict) and set(required).isdisjoint(map(_key, whole)):
        lists = [value for value in whole.values() if isinstance(value, list)]  # as in {"data": [...]}
        whole = lists[0] if len(lists) == 1 else whole
    if len(values) == 1 and isinstance(whole, list):
        return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return values


def _parquet_items(path: Path) -> list[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        items = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise OptionError(f"cannot read {path}: {first_line(error)}") from error
    return [(f"{path}, row {number}", item) for number, item in enumerate(items, 1)]


def read_rows(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """Without the blank ones. Every row has the `required` cells."""
    try:
        data, wanted = path.read_bytes(), [*required, *optional]
    except OSError as error:
        raise OptionError(f"cannot read {path}: {(error.strerror or '').lower()}") from error
    text = "" if data.startswith(b"PAR1") else _decode(data, path)
    if data.startswith(b"PAR1") or JSON_START.match(text):
        items = _json_items(text, path, required) if text else _parquet_items(path)
        if odd := next((where for where, item in items if not isinstance(item, dict)), None):
            raise OptionError(f"{odd}: expected an object with {' and '.join(required)}")
        rows = [_row(where, item.items(), wanted) for where, item in items]
    else:
        rows = _delimited(text, path, required, wanted) if text.strip() else []
    rows = [row for row in rows if any(value is not None for value in row.cells.values())]
    if not rows:
        raise OptionError(f"{path} has no rows")
    for row in rows:
        if missing := [name for name in required if row.cells.get(name) is None]:
            raise OptionError(f"{row.where}: there is no {' and no '.join(missing)}")
    return rows


def warn_of_misspelt_columns(
    path: Path, rows: Sequence[Row], required: Sequence[str], optional: Sequence[str], other_names: Mapping[str, str]
) -> None:
    """An optional column under a wrong name would be dropped without a word."""
    columns = {name for row in rows for name in row.cells}
    for name in sorted(columns - {*required, *optional}):
        meant = other_names.get(name) or next(iter(get_close_matches(name, optional, 1, 0.6)), None)
        if meant and meant not in columns:
            warnings.warn(f"{path} has no column {meant}; its column {name} is ignored", stacklevel=3)


def cell_text(value: Any, name: str, where: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float):
        raise OptionError(f"{where}: {name} must be text; got {value!r:.60}")
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").replace("\xa0", " ").strip()


def cell_path(folder: Path, name: str) -> Path:
    """A table from Windows has backslashes, and one from a Mac may spell accents apart."""
    spellings = [name, name.replace("\\", "/"), unicodedata.normalize("NFD", name)]
    paths = [folder / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111 - Path's raises on "~x"
    return next((path for path in paths if os.path.exists(path)), paths[0])  # noqa: PTH110 - Path's raises on long names
