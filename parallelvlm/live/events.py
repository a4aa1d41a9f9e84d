"""From a standing question's probabilities to events that start and end."""

from collections.abc import Sequence
from typing import NamedTuple

from parallelvlm.errors import OptionError
from parallelvlm.options import check_text
from parallelvlm.options.live import MAX_QUESTION_LENGTH, MAX_QUESTIONS, EventOptions

HYSTERESIS = 1.5  # by default, an event ends at odds this many times lower than those at which it starts


class Event(NamedTuple):
    question: str
    kind: str  # "start" or "end"
    time: float  # of the window's newest frame, in seconds on the source's clock
    probability: float  # of yes


def checked_questions(given: Sequence[object]) -> list[str]:
    """A list among them stands for its items. A question that is repeated counts once."""
    questions = [each for part in given for each in (part if isinstance(part, list | tuple) else [part])]
    if len(questions) > MAX_QUESTIONS:
        raise OptionError(f"there are {len(questions):,} standing questions; the limit is {MAX_QUESTIONS}")
    for question in questions:
        check_text("a standing question", question)
        if len(str(question)) > MAX_QUESTION_LENGTH:
            raise OptionError(f"a standing question may have up to {MAX_QUESTION_LENGTH:,} characters")
    return list(dict.fromkeys(map(str, questions)))


class Trigger:
    """A Schmitt trigger: between its two thresholds, the answer stays as it was."""

    def __init__(self, question: str, options: EventOptions) -> None:
        self.question, self.is_on = question, False
        self._start = options.threshold
        odds = options.threshold / (1 - options.threshold) / HYSTERESIS
        self._end = options.end_threshold or odds / (1 + odds)

    def update(self, time: float, probability: float) -> Event | None:
        was_on, self.is_on = self.is_on, probability >= (self._end if self.is_on else self._start)
        return None if self.is_on == was_on else Event(self.question, "end" if was_on else "start", time, probability)
