"""The bytes that a token stands for, which may be only a part of a character."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in byte-level BPE
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # in SentencePiece


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {token: own.content.encode() for token, own in tokenizer.added_tokens_decoder.items()}
        self._special = {token for token, own in tokenizer.added_tokens_decoder.items() if own.special}
        self._is_byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)  # it may be in a sequence

    def is_special(self, token: int) -> bool:
        """An answer's text leaves such a token out."""
        return token in self._special

    def __call__(self, token: int) -> bytes:
        if token in self._added:
            return bytes(self._added[token])
        letters: str = self._tokenizer.convert_ids_to_tokens(token) or ""  # a padding id has none
        if self._is_byte_level:
            return bytes(BYTE_OF.get(letter, ord("?")) for letter in letters)
        byte = BYTE_TOKEN.fullmatch(letters)
        return bytes.fromhex(byte[1]) if byte else letters.replace("\u2581", " ").encode()
