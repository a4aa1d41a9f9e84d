"""Figures as text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from parallelvlm.errors import printable


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, aligned so that it also reads well in a terminal."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in cells]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def lossy_lines(methods: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [f"{name} is lossy: {', '.join(row['lossy'])}." for name, row in methods.items() if row.get("lossy")]


def machine_line(report: Mapping[str, Any]) -> str:
    hardware = "{cpu}, {threads} threads, {vector_width}; device {device}; ".format(**report["hardware"])
    return hardware + ", ".join(f"{name} {number}" for name, number in report["versions"].items())
