"""The methods that `eval` and `bench` compare. This module imports nothing slow."""

from collections.abc import Callable
from typing import Any

from parallelvlm.options import DRAFTER_CLASSES, check_choice

STOCK = ("stock", "stock-bf16", "stock-lookup", "stock-assistant")
DRAFTING = ("none", *DRAFTER_CLASSES, "auto")
FAST = "-fast"  # after a drafter's name: at precision="fast", whatever --precision says
STOCK_WAYS = tuple(f"stock{kind}{way}" for kind in ("", "-bf16") for way in ("", "-lookup", "-assistant", "-compiled"))
PEERS = {"llama.cpp": False, "llama.cpp-flash": True}  # for `bench` alone, each with whether it has flash attention
METHODS = (*STOCK_WAYS, *DRAFTING, *(name + FAST for name in DRAFTING))


def list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """The type of a flag that takes values with commas between them. Repeated ones count once."""

    def values(text: str) -> list[Any]:
        return list(dict.fromkeys(map(kind, text.split(","))))

    return values


def method_names(listed: str, choices: tuple[str, ...] = METHODS) -> list[str]:
    """Splits the value of --methods at its commas, and checks each name."""
    names = list_of(str.strip)(listed)
    for name in names:
        check_choice("each of --methods", name, choices)
    return names
