"""An answer as it is written."""

from collections.abc import Callable, Generator, Iterator, Sequence
from types import TracebackType
from typing import Any

from parallelvlm.errors import ParallelVLMError
from parallelvlm.stats import Answer

Pieces = Generator[str, None, None]
Deliver = Callable[[Answer], None]


class Stream(Iterator[str]):
    """Pieces of text, in whole characters, that join to `answer.text`. The work is done as they are asked for."""

    def __init__(self, write: Callable[[Deliver], Pieces]) -> None:
        self._answers: list[Answer] = []
        self._pieces = write(self._answers.append)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Cancels the work. What has been written so far becomes the `answer`."""
        self._pieces.close()

    @property
    def answer(self) -> Answer:
        if not self._answers:
            raise ParallelVLMError("this stream has no answer: it is still running, or ended before its first token")
        return self._answers[0]

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


def drain(stream: Stream) -> Answer:
    for _ in stream:
        pass
    return stream.answer


class Detokenizer:
    """Holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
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
        self.text += piece
        return piece
