"""Bounds on a body's structure. Parsing takes hundreds of bytes for each value, so they are checked before it."""

from itertools import accumulate

from parallelvlm.server.errors import ApiError

MAX_VALUES = 50_000
MAX_DEPTH = 100


def check_structure(body: bytes) -> None:
    """It only counts bytes, and leaves it to the parser to say whether they are JSON."""
    too_many = ApiError(400, f"the body has more than this server's limit of {MAX_VALUES:,} JSON values")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a value and its name have at most four
        raise too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    if sum(map(outside_strings.count, b",[{")) > MAX_VALUES:  # one of these comes before each value
        raise too_many
    brackets = outside_strings.translate(None, bytes(set(range(256)) - set(b"[]{}")))[: 2 * MAX_VALUES]
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise ApiError(400, f"the body is nested deeper than this server's limit of {MAX_DEPTH} levels")
