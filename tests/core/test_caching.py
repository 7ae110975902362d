import pytest

from nonlin.caching import MAX_CACHE_ENTRIES, LRUCache


def test_lru_cache_evicts_least_recently_used_key():
    cache = LRUCache()
    for key in [*range(MAX_CACHE_ENTRIES), 0, MAX_CACHE_ENTRIES]:
        cache.get_or_create(key, lambda: "cached")
    assert cache.get_or_create(0, lambda: "recreated") == "cached"
    assert cache.get_or_create(1, lambda: "recreated") == "recreated"


def test_lru_cache_does_not_cache_exceptions():
    cache = LRUCache()
    with pytest.raises(ZeroDivisionError):
        cache.get_or_create("key", lambda: 1 / 0)
    assert cache.get_or_create("key", lambda: 1) == 1
