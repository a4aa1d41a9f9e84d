"""Which option a reply chose. Where that is not clear, it chose none: nothing is guessed."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

# A capital alone. "A" and "I" before a word in lower case are English, unless that word is a verb or a connective.
CAPITAL = r"(?<![A-Za-z0-9'\u2019-])(?![AI] (?!is\b|and\b|or\b|because\b|since\b)[a-z])([A-Z])(?![A-Za-z0-9'\u2019-])"
MARKED = r"(?<![\w'\u2019])([a-z])(?=[.):]|$)"
STATED = re.compile(
    r"(?i:answer|(?:best|correct|right) (?:option|choice)|choose|pick|select)(?i:\W|is|would be|option)*"
    rf"(?:{CAPITAL}|{MARKED})(?!\)? (?:or|and) \(?[A-Z]\b)"
)
LEADING = re.compile(r"\(?([A-Za-z])(?:[.):,]\B|[.):](?![a-zA-Z]\.)|$|\n| -)")


def plain(text: str) -> str:
    """Without case, extra spaces, or punctuation at its ends."""
    return " ".join(text.casefold().split()).strip(" .,!?\"'")


def choice(reply: str, options: Sequence[str]) -> str | None:
    texts = {letter: plain(text) for letter, text in zip(LETTERS, options, strict=False)}
    reply = re.sub(r"[*`]", "", reply.rpartition("</think>")[2]).strip()
    stated = ["".join(match).upper() for match in STATED.findall(reply)]
    leading = [match[1].upper()] if (match := LEADING.match(reply)) else []
    quoted = [letter for letter, text in texts.items() if text and text == plain(reply)]
    lettered = set(re.findall(CAPITAL, reply))
    mentioned = [
        letter for letter, text in texts.items() if text and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", plain(reply))
    ]
    for evidence in (stated[-1:], leading, quoted, lettered, mentioned):  # the surest first
        if found := [letter for letter in evidence if letter in texts]:
            return found[0] if len(found) == 1 else None
    return None
