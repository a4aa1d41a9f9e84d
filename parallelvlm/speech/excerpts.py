"""A transcript as lines for a prompt, and which of them to keep when there is no room for all."""

import re
import sqlite3
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from parallelvlm.answer import Cue
from parallelvlm.options.declaring import seconds

# A line's time costs several tokens, so short cues share a line. These are bytes, which tokens follow in any script.
SHORTEST_LINE, LONGEST_LINE = 60, 160
LONGEST_CUE = 300  # characters
PAUSE_SECONDS = 3
SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")
UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # each sign then counts as a word
CLOCK_TIME = re.compile(r"\b\d{1,3}(?::[0-5]\d){1,2}\b")
MOST_MATCHES, MOST_WORDS = 6, 256
# In a question, these say nothing of its subject.
ASKING = """a about an and any are as at be by can could did do does for from had has have he her his how i in is it its
me of on or s she so that the their there they this to was we were what when where which who why will with would you
clip describe detail lecturer mention mentioned said say says speaker talk tell video
answer based best choice choices correct directly following given letter option question select subtitles"""
STOP_WORDS = frozenset(ASKING.split())


class Line(NamedTuple):
    cues: list[Cue]

    @property
    def text(self) -> str:
        return " ".join(cue.text for cue in self.cues)

    def __str__(self) -> str:
        """If a line starts with its time, or has a bare one, a small model may write more times and no answer."""
        minutes, rest = divmod(int(self.cues[0].start), 60)
        hours, minutes = divmod(minutes, 60)
        hour = f"{hours}:" if hours else ""
        return f'"{self.text}" (said at {hour}{minutes:02}:{rest:02})\n'


def _pieces(cue: Cue) -> Iterator[Cue]:
    if len(cue.text) <= LONGEST_CUE:
        yield cue
        return
    texts = textwrap.wrap(cue.text, LONGEST_LINE)
    step = (cue.end - cue.start) / len(texts)
    yield from (Cue(cue.start + at * step, cue.start + (at + 1) * step, text) for at, text in enumerate(texts))


def _is_complete(line: Line, following: Cue) -> bool:
    length = len(line.text.encode())
    is_sentence = length >= SHORTEST_LINE and bool(SENTENCE_END.search(line.text))
    return is_sentence or length >= LONGEST_LINE or following.start - line.cues[-1].end > PAUSE_SECONDS


def as_lines(cues: Iterable[Cue]) -> list[Line]:
    lines: list[Line] = []
    for cue in (piece for whole in cues for piece in _pieces(whole)):
        if not lines or _is_complete(lines[-1], cue):
            lines.append(Line([]))
        lines[-1].cues.append(cue)
    return lines


def spread(costs: Sequence[int], budget: int) -> list[int]:
    """The numbers of lines from all over the transcript, from the first on, that cost at most `budget`."""
    share, chosen, spent, passed = budget / sum(costs), [], 0, 0
    for number, cost in enumerate(costs):
        if spent <= share * passed and spent + cost <= budget:
            chosen.append(number)
            spent += cost
        passed += cost
    return chosen


def _spaced(text: str) -> str:
    return UNSPACED.sub(r" \g<0> ", text)


def _matches(lines: Sequence[Line], question: str) -> list[int]:
    """The matching lines by SQLite's BM25, best first, down to half of the best score."""
    words = dict.fromkeys(_spaced(question).lower().replace("'", " ").split())
    terms = [word.replace('"', " ") for word in words if word.strip('.,;:!?"()') not in STOP_WORDS][:MOST_WORDS]
    if not terms:
        return []
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE lines USING fts5(text, tokenize='porter unicode61')")
        rows = ((number, _spaced(line.text)) for number, line in enumerate(lines))
        database.executemany("INSERT INTO lines(rowid, text) VALUES (?, ?)", rows)
        query = " OR ".join(f'"{term}"' for term in terms).replace("\0", " ")
        search = "SELECT rowid, -rank FROM lines WHERE lines MATCH ? ORDER BY rank, rowid LIMIT ?"
        scored = database.execute(search, (query, MOST_MATCHES)).fetchall()
    return [number for number, score in scored if score >= scored[0][1] / 2]


def bearing_on(question: str, lines: Sequence[Line], costs: Sequence[int], budget: int) -> list[int]:
    """The numbers of the lines that have the question's words or a time that it names, and of their neighbours."""
    times = [seconds("a time", time) for time in CLOCK_TIME.findall(question)[:MOST_MATCHES]]
    named = [max(sum(line.cues[0].start < time + 1 for line in lines) - 1, 0) for time in times]
    found = [*named, *_matches(lines, question)]
    wanted = dict.fromkeys(number + step for number in found for step in (0, 1, -1) if 0 <= number + step < len(lines))
    chosen = []
    for number in wanted:
        if costs[number] <= budget:
            chosen.append(number)
            budget -= costs[number]
    return sorted(chosen)
