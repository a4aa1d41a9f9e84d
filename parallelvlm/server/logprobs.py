"""The log-probabilities of a reply's text. Their bytes join to that text, with no reasoning, call or stop string."""

import codecs
import math
from collections import deque
from typing import Any, NamedTuple

from parallelvlm import Logprob, Stream
from parallelvlm.models.spelling import Speller

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
Entry = dict[str, Any]


class Spelt(NamedTuple):
    logprob: Logprob
    places: list[tuple[int, int]]  # each of its bytes, with the number of the character that it is a part of


class TextLogprobs:
    """A token is given out once the text that it spells has been. One that is only partly in the text is cut."""

    def __init__(self, spell: Speller) -> None:
        self._spell, self._waiting = spell, deque[Spelt]()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens = self._characters = 0  # of the text's tokens so far

    def take(self, stream: Stream, length: int, final: bool) -> list[Entry]:
        """The new entries, now that the text has this many characters."""
        logprobs, places = stream.logprobs, stream.written.text_places
        self._waiting += (self._spelt(logprobs[place]) for place in places[self._tokens :])
        self._tokens = len(places)
        shown, entries = range(stream.written.skipped, stream.written.skipped + length), []
        while self._waiting and (final or all(place < shown.stop for _, place in self._waiting[0].places)):
            logprob, bytes_and_places = self._waiting.popleft()
            if own := bytes(byte for byte, place in bytes_and_places if place in shown):
                rivals = [_entry(self._spell(token), value) for token, value in logprob.top]
                entries.append(_entry(own, logprob.logprob) | {"top_logprobs": rivals})
        return entries

    def _spelt(self, logprob: Logprob) -> Spelt:
        places = []
        for byte in b"" if self._spell.is_special(logprob.token_id) else self._spell(logprob.token_id):
            self._characters += len(self._decoder.decode(bytes([byte])))
            is_unfinished = bool(self._decoder.getstate()[0])
            places.append((byte, self._characters if is_unfinished else self._characters - 1))
        return Spelt(logprob, places)


def _entry(spelt: bytes, logprob: float) -> Entry:
    finite = logprob if math.isfinite(logprob) else LEAST_LOGPROB
    return {"token": spelt.decode(errors="replace"), "logprob": finite, "bytes": list(spelt)}
