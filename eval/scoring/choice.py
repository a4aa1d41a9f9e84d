"""Which option a reply chose. Where that is not clear, it chose none: nothing is guessed."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

INSIDE_A_WORD = r"[A-Za-z0-9'\u2019-]"
# Before any other word in lower case, "A" and "I" are English.
AFTER_A_LETTER = "is|was|and|or|as|because|since|given|for|seems|looks|fits|matches|would"
CAPITAL = rf"(?<!{INSIDE_A_WORD})(?![AI] (?!(?:{AFTER_A_LETTER})\b)[a-z])([A-Z])(?!{INSIDE_A_WORD})"
SMALL = rf"(?<!{INSIDE_A_WORD})([a-z])(?=[.):]|$)"
NOT_A_LIST = r"(?!\)?(?:,|,? or|,? and) \(?[A-H]\b(?! (?!or|and)[a-z]))"
STATED = re.compile(
    r"(?<!not )(?<!n't )\b(?i:answer|(?:best|correct|right) (?:option|choice)|choose|pick|select)"
    rf"(?i:\W|is|would be|option)*(?:{CAPITAL}|{SMALL}){NOT_A_LIST}"
)
LEADING = re.compile(rf"\(?([A-Za-z]){NOT_A_LIST}(?:[.):,]\B|[.):](?![a-zA-Z]\.)|$|\n| -)")


def plain(text: str) -> str:
    """Without case, extra spaces, or punctuation at its ends."""
    return " ".join(text.casefold().split()).strip(" .,!?\"'")


def choice(reply: str, options: Sequence[str]) -> str | None:
    texts = {letter: plain(text) for letter, text in zip(LETTERS, options, strict=False)}
    reply = re.sub(r"[*`]", "", reply.rpartition("</think>")[2]).strip()
    said = plain(reply)
    quoted = [letter for letter, text in texts.items() if len(text) > 1 and text == said]
    stated = ["".join(match).upper() for match in STATED.findall(reply)]
    leading = [match[1].upper()] if (match := LEADING.match(reply)) else []
    lettered = set(re.findall(CAPITAL, reply))
    mentioned = [
        letter for letter, text in texts.items() if text and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", said)
    ]
    for evidence in (quoted, stated[-1:], leading, lettered, mentioned):  # the surest first
        if found := [letter for letter in evidence if letter in texts]:
            return found[0] if len(found) == 1 else None
    return None
