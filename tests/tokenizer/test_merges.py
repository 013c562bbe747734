import re
from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from megatron_ara._merges import Pairs, Words


def joined(word, pair, symbol):
    out = []
    for item in word:
        if out and (out[-1], item) == pair:
            out[-1] = symbol
        else:
            out.append(item)
    return out


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=12), st.integers(1, 5)), max_size=8), st.integers(1, 3))
def test_merges_are_those_of_recounting_after_each(words, least):
    symbols = [symbol for word, _ in words for symbol in [*word, -1]]
    pairs = Pairs(symbols, [weight for word, weight in words for _ in range(len(word) + 1)], least)
    for symbol in range(3, 100):
        counts = Counter()
        for word, weight in words:
            for pair in pairwise(word):
                counts[pair] += weight
        best = min((pair for pair in counts if counts[pair] >= least), key=lambda p: (-counts[p], p), default=None)
        assert pairs.pop() == best
        if best is None:
            return
        pairs.merge(*best, symbol)
        words = [(joined(word, best, symbol), weight) for word, weight in words]


def test_a_pair_that_is_passed_over_does_not_come_back():
    pairs = Pairs([0, 1, -1, 2, 3], [9, 9, 9, 5, 5], 1)
    assert [pairs.pop(), pairs.pop(), pairs.pop()] == [(0, 1), (2, 3), None]


@given(st.lists(st.text("بتث،٢). x\U0001f600\ufeff", max_size=200), max_size=8))
def test_words_are_those_of_a_regular_expression(texts):
    words = Words("بتث", "،٢", ").", 4)
    for text in texts:
        words.add(text)
    found = (word for text in texts for word in re.findall(r" ?(?:[بتث]{1,4}|[).]{0,3}[،٢]{1,4})", text))
    assert sorted(words.counts()) == sorted(Counter(found).items())


def test_counts_survive_the_growth_of_the_table():
    words = Words("0123456789", "", "", 64)
    words.add("".join(f" {number}" for number in range(1000)) * 3)
    assert dict(words.counts()) == {f" {number}": 3 for number in range(1000)}
