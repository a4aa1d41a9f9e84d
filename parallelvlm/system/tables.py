"""Rows of a table as people save one: CSV, JSON Lines, JSON or Parquet. The content decides which, and not the name."""

import csv
import io
import json
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError, first_line, system_reason
from parallelvlm.options import FrameOptions
from parallelvlm.system.text import decode_text

DELIMITERS = ",;\t"
NOT_SPACE, JSON_START = re.compile(r"\S"), re.compile(r'\s*(\{|\[\s*[\]\[{"\d])')
TITLE_ROWS = 20  # the header is looked for this far down
ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip and .xlsx, .xls, gzip
SAVE_AS = "save the table as CSV in UTF-8, JSON Lines, JSON or Parquet"
TIME_COLUMNS = {
    "start": ("start_time", "start_seconds", "start_sec", "start_s", "begin", "time_start"),
    "end": ("end_time", "end_seconds", "end_sec", "end_s", "stop", "time_end"),
}
DECIMAL_COMMA = re.compile(r"\d+,\d{1,2}|[\d:]+:\d+,\d+")  # but 1,500 could be either number
EXPONENT = re.compile(r"\d+(?:[.,]\d+)?[eE][+-]?\d+")  # as a spreadsheet's scientific format writes a number

TimeRange = tuple[float, float | None]  # seconds; None is the video's end


class Row(NamedTuple):
    where: str  # for messages
    cells: dict[str, Any]  # by name in lower case
    repeated: frozenset[str] = frozenset()  # names that two columns have


def _key(name: object) -> str:
    return str(name).strip().lstrip("\ufeff").casefold()


def _is_blank(value: object) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def _row(where: str, pairs: Iterable[tuple[object, Any]]) -> Row:
    cells: dict[str, Any] = {}
    repeated = set()
    for name, value in pairs:
        if _key(name) in cells:
            repeated.add(_key(name))
        if cells.get(_key(name)) is None:
            cells[_key(name)] = None if _is_blank(value) else value
    return Row(where, cells, frozenset(repeated))


def _delimited(text: str, path: Path, required: Sequence[str]) -> list[Row]:
    lines = list(io.StringIO(text, newline=""))
    for skipped, line in enumerate(lines[:TITLE_ROWS]):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if set(required) <= set(map(_key, header)):
                return _records(lines, skipped + 1, delimiter, header, path)
    if path.suffix.lower() in (".json", ".jsonl"):
        raise OptionError(f"{path} is not valid JSON: it starts with {text.lstrip()[:20]!r}")
    raise OptionError(f"{path} has no header row with the columns {' and '.join(required)}")


def _records(lines: list[str], first: int, delimiter: str, header: list[str], path: Path) -> list[Row]:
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
                rows.append(_row(where, zip(header, cells, strict=False)))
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


def _refuse_repeated(rows: Sequence[Row], used: Collection[str]) -> None:
    for row in rows:
        if names := sorted(row.repeated.intersection(used)):
            raise OptionError(f"{row.where}: two columns are called {names[0]}; remove one")


def read_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """Without the blank ones. Every row has the `required` cells."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {system_reason(error)}") from error
    if data.startswith(ARCHIVES):
        raise OptionError(f"{path} is a workbook or an archive; {SAVE_AS}")
    text = "" if data.startswith(b"PAR1") else decode_text(data, path, SAVE_AS)
    if data.startswith(b"PAR1") or JSON_START.match(text):
        items = _json_items(text, path, required) if text else _parquet_items(path)
        if odd := next((where for where, item in items if not isinstance(item, dict)), None):
            raise OptionError(f"{odd}: expected an object with {' and '.join(required)}")
        rows = [_row(where, item.items()) for where, item in items]
    else:
        rows = _delimited(text, path, required) if text.strip() else []
    rows = [row for row in rows if any(value is not None for value in row.cells.values())]
    if not rows:
        raise OptionError(f"{path} has no rows")
    _refuse_repeated(rows, required)
    for row in rows:
        if missing := [name for name in required if row.cells.get(name) is None]:
            raise OptionError(f"{row.where}: there is no {' and no '.join(missing)}")
    return rows


def column_names(rows: Sequence[Row]) -> list[str]:
    """The columns' names in the file's order. A column with neither a name nor a value is left out."""
    names = (name for row in rows for name, value in row.cells.items() if name or value is not None)
    return list(dict.fromkeys(names))


def squeezed(name: str) -> str:
    """So that "Start time", start_time and startTime are one name."""
    return re.sub(r"[\W_]", "", name)


def find_columns(path: Path, rows: Sequence[Row], other_names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The column that holds each of `other_names`: the one of that name, or else the one with another usual name."""
    columns, found = column_names(rows), {}
    filled = [column for column in columns if any(row.cells.get(column) is not None for row in rows)]
    for name, others in other_names.items():
        spellings = set(map(squeezed, (name, *others)))
        matches = [name] if name in filled else [column for column in filled if squeezed(column) in spellings]
        if len(matches) > 1:
            raise OptionError(f"{path}: the columns {' and '.join(matches)} could each be {name}; rename one to {name}")
        if matches or name in columns:
            found[name] = matches[0] if matches else name
    return found


def check_columns(path: Path, rows: Sequence[Row], used: Collection[str], absent: Collection[str]) -> None:
    """Names every column that is not `used`, and suggests an `absent` one that it may have been meant for."""
    _refuse_repeated(rows, used)

    def described(name: str) -> str:
        meant = get_close_matches(name, absent, 1, 0.6)
        return f"{name} (did you mean {meant[0]}?)" if meant else name or "one with no name"

    if unused := [described(name) for name in column_names(rows) if name not in used]:
        warnings.warn(f"{path} has columns that are not used: {', '.join(unused)}", stacklevel=3)


def cell_time_range(row: Row, columns: Mapping[str, str]) -> TimeRange | None:
    """The stretch of its video that a row is about, if it gives one. `columns` is from `find_columns`."""
    times = {name: _time(row.cells.get(columns[name])) for name in TIME_COLUMNS if name in columns}
    if all(time is None for time in times.values()):
        return None
    try:
        start, end = FrameOptions(start=times.get("start"), end=times.get("end")).time_range
    except OptionError as error:
        raise OptionError(f"{row.where}: {error}") from None
    return start, None if end == math.inf else end


def _time(value: Any) -> float | str | None:
    if value is None or isinstance(value, int | float):
        return value
    text = str(value).strip()  # Parquet has types for decimals, times and durations
    if EXPONENT.fullmatch(text):
        return float(text.replace(",", "."))
    return text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text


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
