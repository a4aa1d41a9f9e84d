"""What a decoder remembers between calls, within one bound on its size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class LruCache:
    """Holds the most recently used values up to `limit` bytes. Each value says what it takes in its `nbytes`."""

    def __init__(self, limit: float) -> None:
        self.limit, self.nbytes, self._usual_limit = limit, 0, limit
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.lock = threading.RLock()

    def get(self, key: Hashable) -> Any:
        with self.lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def take(self, key: Hashable) -> Any:
        """Removes the value, and returns it."""
        with self.lock:
            value, size = self._entries.pop(key, (None, 0))
            self.nbytes -= size
            return value

    def put(self, key: Hashable, value: Any) -> None:
        with self.lock:
            self.take(key)
            if (size := value.nbytes) > self.limit or not self.limit:
                return
            self._entries[key], self.nbytes = (value, size), self.nbytes + size
            self._trim(self.limit)

    def stretch(self, limit: float) -> None:
        """Until the next call, the limit is this if that is more than usual."""
        with self.lock:
            self.limit = max(limit, self._usual_limit)
            self._trim(self.limit)

    def clear(self) -> None:
        with self.lock:
            self._trim(0)

    def _trim(self, limit: float) -> None:
        while self.nbytes > limit:
            self.take(next(iter(self._entries)))
