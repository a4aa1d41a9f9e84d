"""From an answer's tokens to pieces of text."""

from collections.abc import Sequence
from typing import Any


class Detokenizer:
    """Holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Any, lead: str = "") -> None:
        """`lead` is how the tokens will begin, and is left out."""
        self._tokenizer, self._lead = tokenizer, lead
        self.text = ""  # given out so far
        self._context = self._done = 0  # tokens from `_context` to `_done` are decoded again, for their spacing

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def piece(self, ids: Sequence[int], final: bool) -> str:
        """The new text in `ids`, which is the whole answer so far."""
        piece = self._decode(ids[self._context :])[len(self._decode(ids[self._context : self._done])) :]
        if not piece or (piece.endswith("\ufffd") and not final):
            return ""
        self._context, self._done = self._done, len(ids)
        piece, self._lead = piece[len(self._lead) :], self._lead[len(piece) :]
        self.text += piece
        return piece
