"""Caches for objects that are expensive to create, and the digests that serve as their keys."""

import hashlib
from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import cast
from weakref import WeakValueDictionary

MAX_CACHE_ENTRIES = 256  # prepared calls of one operation, or plans of one kernel

_shared_objects: WeakValueDictionary[object, object] = WeakValueDictionary()
_recent: deque[object] = deque(maxlen=64)  # strong references to the newest shared objects


class LRUCache[ValueT]:
    """A `functools.lru_cache` for values that cannot be created from their key alone.

    A prepared call's key has no sizes, but its creation must see the arrays to report their shapes in errors.
    `lru_cache` on the creating function would keep those arrays alive.
    """

    def __init__(self) -> None:
        # A slot is a list that is empty until its value has been created.
        self._get_slot: Callable[[Hashable], list[ValueT]] = lru_cache(MAX_CACHE_ENTRIES)(lambda key: [])

    def get_or_create(self, key: Hashable, create: Callable[[], ValueT]) -> ValueT:
        """Return the value for `key`, calling `create` on a miss. An exception from `create` is not cached."""
        slot = self._get_slot(key)
        if not slot:
            slot.append(create())
        return slot[0]


def add_native_entry[EntryT: tuple[object, ...]](table: list[tuple[object, ...]], entry: EntryT) -> EntryT:
    """Add `entry` to a table that native code searches, and return it. A full table evicts its oldest entry.

    `table[0]` is the tuple of entries, newest first, and each entry starts with an 8-byte key. The tuple is replaced
    instead of mutated, because other threads may be reading it.
    """
    table[0] = (entry, *table[0][: MAX_CACHE_ENTRIES - 1])
    return entry


def compute_digest(plain_data: object) -> str:
    """Hash nested tuples of numbers and strings. The result is the same in every process."""
    return hashlib.blake2b(repr(plain_data).encode(), digest_size=16).hexdigest()


def get_or_create[ValueT](key: object, create: Callable[[], ValueT]) -> ValueT:
    """Return the process-wide object for `key`, such as the machine code for a digest, calling `create` on a miss.

    The cache holds its objects weakly, except for the newest few: a worker process receives the same formula with
    each task, and drops it between tasks.
    """
    value = _shared_objects.get(key)
    if value is None:
        value = _shared_objects.setdefault(key, create())
        _recent.append(value)
    return cast(ValueT, value)
