"""One caller's standing questions, and the observations that it has not read yet."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from parallelvlm.live.events import Event, Trigger
from parallelvlm.live.window import Window
from parallelvlm.options.live import EventOptions


class Observation(NamedTuple):
    window: Window
    probabilities: dict[str, float]  # of yes, by question
    events: list[Event]


class Observer:
    """An unread observation gives way to the next unless it has events, so a slow reader loses no event."""

    def __init__(self, questions: Sequence[str], options: EventOptions) -> None:
        self.questions = questions
        self._triggers = [Trigger(question, options) for question in questions]
        self._unread: deque[Observation] = deque()
        self._changed = threading.Condition()
        self._latest, self._has_ended = -1, False

    def observe(self, window: Window, stop: threading.Event) -> None:
        """A window that is no newer than the last is ignored."""
        probabilities = window.prefill(self.questions, stop)
        with self._changed:
            if window.number <= self._latest:
                return
            self._latest = window.number
            events = (trigger.update(window.times[-1], probabilities[trigger.question]) for trigger in self._triggers)
            if self._unread and not self._unread[-1].events:
                self._unread.pop()
            self._unread.append(Observation(window, probabilities, [event for event in events if event]))
            self._changed.notify_all()

    def take(self) -> Observation | None:
        """Waits for the next. None after the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._has_ended)
            return self._unread.popleft() if self._unread else None

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
