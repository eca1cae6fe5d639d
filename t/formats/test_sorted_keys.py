import gc
from random import Random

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


def test_the_collector_finds_none_of_many_keys():
    many = tuple(range(1000, 6000))
    for order in many, many[::-1]:
        keys = sorted_keys.SortedKeys()
        for key in order:
            keys.add(key)
        assert [each for each in gc.get_referrers(*order[::99]) if type(each) is list] == []
