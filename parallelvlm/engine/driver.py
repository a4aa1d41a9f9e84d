"""The engine has no thread of its own. Of the callers that are waiting for something, one steps it for them all.

A thread of its own would be a second team of OpenMP threads, which costs a lone caller a tenth of its speed.

Ctrl-C can raise between any two calls, and would leave a lock or a condition held. So each change here is one
atomic operation, and leaving can be repeated.
"""

from collections.abc import Callable
from queue import SimpleQueue

Caller = SimpleQueue[None]  # it gets an item whenever its condition may have changed


class Driver:
    def __init__(self) -> None:
        self._callers: set[Caller] = set()
        self._turn: dict[str, Caller] = {}  # the one that is stepping

    def run(self, step: Callable[[], None], until: Callable[[], bool], wait: bool = True) -> None:
        """Returns once `until` holds. Meanwhile this thread calls `step`, unless another is doing so.

        Without `wait`, it returns in that case too, so a finalizer may call it.
        """
        caller = Caller()
        try:
            self._callers.add(caller)
            while not until():
                if self._turn.setdefault("stepping", caller) is caller:
                    if not until():  # the last one to step may have seen to it
                        step()
                    self._wake(but=caller)
                elif wait:
                    caller.get()
                else:
                    break
            self._leave(caller)
        except BaseException:
            self._leave(caller)
            raise

    def _wake(self, but: Caller) -> None:
        for caller in self._callers - {but}:
            caller.put(None)

    def _leave(self, caller: Caller) -> None:
        self._callers.discard(caller)
        if self._turn.get("stepping") is caller:
            del self._turn["stepping"]
        if not self._turn:
            self._wake(but=caller)
