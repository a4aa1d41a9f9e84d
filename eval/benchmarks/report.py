"""What a suite has measured, as tables of text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from parallelvlm.eval.tables import table

if TYPE_CHECKING:
    import torch


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def of(cls, header: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
        return cls(list(header), [list(map(str, row)) for row in rows])

    def __str__(self) -> str:
        return table(self.header, self.rows)


class Report(NamedTuple):
    device: "torch.device"
    parts: Sequence[Table | str]  # a string is a remark

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.parts))
