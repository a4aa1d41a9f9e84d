"""What `mm_processor_kwargs` may set. The names are those of transformers' processors, and the argument is vLLM's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from parallelvlm.errors import OptionError
from parallelvlm.options.declaring import check_integer, check_number, check_type

MAX_ENLARGED = 1 << 24  # pixels: more than any processor makes of a small picture
SAMPLING = ("fps", "num_frames", "min_frames", "max_frames")
EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def _check_size(name: str, size: Any) -> None:
    if not (isinstance(size, dict) and size.keys() <= EDGES.keys()):
        raise OptionError(f"{name} must be a dict with shortest_edge, longest_edge or both")
    for edge, pixels in size.items():
        CHECKS[EDGES[edge]](f"{name}.{edge}", pixels)


def _check_rate(name: str, rate: Any) -> None:
    """qwen-vl-utils gives a list, with a rate for each video."""
    rates = rate if isinstance(rate, list) and rate else [rate]
    for each in rates:
        check_number(name, each, 1000)
    if len(set(rates)) > 1:
        raise OptionError(f"{name} must be one rate for all videos; give each its own in its part")


CHECKS: dict[str, Callable[[str, Any], None]] = {
    "do_sample_frames": partial(check_type, types=bool, wanted="true or false"),
    "fps": _check_rate,
    **dict.fromkeys(SAMPLING[1:], partial(check_integer, low=1, high=2**20)),
    "min_pixels": partial(check_integer, low=1, high=MAX_ENLARGED),
    "max_pixels": partial(check_integer, low=1, high=2**40),
    "size": _check_size,
}


def check_processor_settings(name: str, settings: Any) -> None:
    check_type(name, settings, dict, "a dict")
    for key, value in settings.items():
        if key not in CHECKS:
            raise OptionError(f"{key!r:.60} in {name} is not supported; the settings are {', '.join(CHECKS)}")
        if value is not None:
            CHECKS[key](f"{name}.{key}", value)


def rate_in(settings: Mapping[str, Any]) -> float | None:
    rate: Any = settings.get("fps")
    return rate[0] if isinstance(rate, list) else rate  # type: ignore[no-any-return]


def sampling_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that choose a video's frames."""
    given = {name: settings.get(name) for name in SAMPLING} | {"fps": rate_in(settings)}
    return {name: value for name, value in given.items() if value and settings.get("do_sample_frames") is not False}


def bounds_in(settings: Mapping[str, Any]) -> dict[str, int]:
    """Those that size the pictures, by the keys of a processor's `size`."""
    return (settings.get("size") or {}) | {edge: settings[name] for edge, name in EDGES.items() if settings.get(name)}
