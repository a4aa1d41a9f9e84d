"""What a decoder remembers between calls, within one bound on its size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class LruCache:
    """Holds the most recently used values up to `limit` bytes. Each value says what it takes in its `nbytes`."""

    def __init__(self, limit: float) -> None:
        self.limit, self.nbytes = limit, 0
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
            while self.nbytes > self.limit:
                self.take(next(iter(self._entries)))
