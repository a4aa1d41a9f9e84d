"""The one thread that steps the engine. A thread for each client would bring a team of OpenMP threads for each."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from parallelvlm.stream import Stream, StreamGroup, Update

Listener = Callable[[Update], bool]  # called on that thread; False ends its stream


class Worker:
    """It reads every stream as fast as it is written, so a client that does not read holds up no one."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[tuple[Stream, Listener | None] | None] = SimpleQueue()
        self._streams, self._listeners = StreamGroup(), dict[Stream, Listener]()
        self._thread = threading.Thread(target=self._run, name="parallelvlm-engine", daemon=True)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, stream: Stream, listener: Listener) -> None:
        self._orders.put((stream, listener))

    def cancel(self, stream: Stream) -> None:
        self._orders.put((stream, None))

    def _run(self) -> None:
        with self._streams:
            while self._obey():
                self._deliver()

    def _obey(self) -> bool:
        """Waits if there is nothing to do. False once it is told to stop."""
        while not (self._streams and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            stream, listener = order
            if listener:
                self._listeners[stream] = listener
                self._streams.add(stream)
            else:
                self._drop(stream)
            del order, stream, listener  # or the last request's frames would stay for as long as the server is idle
        return True

    def _deliver(self) -> None:
        try:
            updates = list(self._streams.poll(until=lambda: not self._orders.empty()))
        except Exception as error:  # one that belongs to no single request
            updates = [Update(stream, "", True, error) for stream in self._listeners]
        for update in updates:
            if not self._listeners[update.stream](update) or update.has_ended:
                self._drop(update.stream)

    def _drop(self, stream: Stream) -> None:
        self._listeners.pop(stream, None)
        self._streams.remove(stream)
