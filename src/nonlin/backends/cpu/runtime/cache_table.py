"""Instructions that compute a 64-bit cache key, and search a table that `caching.add_native_entry` fills."""

from collections.abc import Iterator

from nonlin.backends.cpu.codegen.llvm_ir import PTR, Value, Variable
from nonlin.backends.cpu.runtime.python_objects import get_bytes_data, load_length, load_tuple_item

_GOLDEN_RATIO_MULTIPLIER = -0x61C8864680B583EB


def combine_hash(key: Value, word: Value) -> Value:
    """Return `key` with `word` mixed in. For a fixed `word`, this is a bijection."""
    product = (key ^ word) * _GOLDEN_RATIO_MULTIPLIER
    return product ^ (product >> 29)


def update_key(key: Variable, word: Value) -> None:
    key.set(combine_hash(key.get(), word))


def acquire_entries(table: Value) -> Value:
    """Return a new reference to the tuple of entries, so that no other thread can free an entry's code as it runs."""
    return table.fn.call(PTR, "PySequence_GetItem", table, 0)


def iterate_matching_entries(entries: Value, key: Value) -> Iterator[Value]:
    """Emit a loop over the entries that start with `key`."""
    for i in entries.fn.emit_for(0, load_length(entries)):
        entry = load_tuple_item(entries, i)
        with entries.fn.emit_if(get_bytes_data(load_tuple_item(entry, 0))[0] == key):
            yield entry
