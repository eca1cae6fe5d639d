import gc
from random import Random

import pytest

from fluxlite.formats import sorted_keys


def test_the_first_key_is_the_lowest_while_pages_split_and_go(monkeypatch):
    monkeypatch.setattr(sorted_keys, "PAGE_KEYS", 2)
    random, keys, present = Random(0), sorted_keys.SortedKeys(), set()
    for step in range(3000):
        if present and random.random() < (0.7 if step // 100 % 2 else 0.3):
            present.remove(key := random.choice([min(present), *present]))
            keys.remove(key)
        elif (key := random.randrange(-50, 50)) not in present:
            present.add(key)
            keys.add(key)
        assert keys.first == min(present, default=None)


@pytest.mark.parametrize("absent", [5, 15, 25])
def test_removing_a_key_that_is_not_there_raises_and_takes_no_other(absent):
    keys = sorted_keys.SortedKeys()
    keys.add(10)
    keys.add(20)
    with pytest.raises(KeyError):
        keys.remove(absent)
    keys.remove(10)
    assert keys.first == 20


def test_the_collector_finds_none_of_many_keys():
    many = tuple(range(1000, 6000))
    for order in many, many[::-1]:
        keys = sorted_keys.SortedKeys()
        for key in order:
            keys.add(key)
        assert [each for each in gc.get_referrers(*order[::99]) if type(each) is list] == []
