"""Continued BPE: new merges are learned over the base's own segmentation, so every new token is reachable."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from megatron_ara._merges import Pairs
from megatron_ara.tokenizer.draft import Draft
from megatron_ara.tokenizer.script import BLOCKS, LETTERS_AND_MARKS, PHRASE

LEAST_COUNT = 2  # what was seen once says nothing about other text
LONGEST_WORD = 64  # characters; keeps a held-down key from becoming tokens
GAP = -1

# A word, or a run of Arabic punctuation, digits or presentation forms. No other text can change its ids.
_WORDS = re.compile(
    f" ?(?:[{LETTERS_AND_MARKS}]{{1,{LONGEST_WORD}}}|(?:(?![{LETTERS_AND_MARKS}])[{BLOCKS}]){{1,{LONGEST_WORD}}})"
)
_PHRASES = re.compile(f" ?{PHRASE}")
_ARABIC = re.compile(f"[{BLOCKS}]")
_ARABIC_FIRST_BYTE = re.compile(b"[\xd8-\xdb]")
_TWO_DIGITS = re.compile(r"\d.*\d")
_SHADDA_AND_VOWEL = re.compile("\u0651[\u064b-\u0650]|[\u064b-\u0650]\u0651")


def count_words(texts: Iterable[str]) -> Counter[str]:
    """Arabic words, each with the space before it."""
    words: Counter[str] = Counter()
    for text in texts:
        words.update(_WORDS.findall(text))
    return words


def learn_words(draft: Draft, words: Counter[str], size: int) -> None:
    """Append tokens inside words until the vocabulary has `size`, or nothing is left to learn."""
    words = _with_both_mark_orders(words)
    if not draft.byte_level:
        _add_characters(draft, words, size)
    symbols, lengths = array("i"), array("i")
    for pieces in _segment(draft, words):
        symbols.extend(pieces)
        symbols.append(GAP)
        lengths.append(len(pieces) + 1)
    _learn(draft, Pairs(symbols, np.repeat(list(words.values()), lengths), LEAST_COUNT), size)


def learn_phrases(draft: Draft, texts: Iterable[str], size: int) -> None:
    """Go on to `size` with merges that may cross the single spaces between Arabic words."""
    phrases = Counter(phrase for text in texts for phrase in _PHRASES.findall(text))
    words = count_words(phrases)
    pieces = {word: array("i", found) for word, found in zip(words, _segment(draft, words), strict=True)}
    symbols, lengths = array("i"), array("i")
    for phrase in phrases:
        start = len(symbols)
        for word in _WORDS.findall(phrase):
            symbols.extend(pieces[word])
        symbols.append(GAP)
        lengths.append(len(symbols) - start)
    _learn(draft, Pairs(symbols, np.repeat(list(phrases.values()), lengths), LEAST_COUNT), size)


def _with_both_mark_orders(words: Counter[str]) -> Counter[str]:
    """Keyboards put the shadda before its vowel and NFC puts it after; a corpus may show one order only."""
    both = words.copy()
    for word, count in words.items():
        if count >= 4 and "\u0651" in word:
            swapped = _SHADDA_AND_VOWEL.sub(lambda marks: marks[0][::-1], word)
            both[swapped] = max(both[swapped], count // 4)
    return both


def _add_characters(draft: Draft, words: Mapping[str, int], size: int) -> None:
    """A SentencePiece-style vocabulary spells a character that it lacks in byte tokens, which never merge."""
    normalizer = draft.segmenter().normalizer
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for character in normalizer.normalize_str(word) if normalizer else word:
            if character not in draft.ids:
                counts[character] += count
    for character, count in counts.most_common():
        if count >= LEAST_COUNT and draft.size < size and _ARABIC.match(character):
            draft.add_token(character)


def _segment(draft: Draft, words: Iterable[str]) -> Iterator[list[int]]:
    """Each word's ids, with a gap wherever the pre-tokenizer cuts it."""
    segmenter, rest = draft.segmenter(), iter(words)
    while batch := list(islice(rest, 4096)):
        for encoding in segmenter.encode_batch(batch, add_special_tokens=False):
            ids, parts = encoding.ids, encoding.word_ids
            if parts and parts[-1]:
                for at in range(len(ids) - 1, 0, -1):
                    if parts[at] != parts[at - 1]:
                        ids.insert(at, GAP)
            yield ids


def _learn(draft: Draft, pairs: Pairs, size: int) -> None:
    while draft.size < size and (pair := pairs.pop()):
        left, right = draft.tokens[pair[0]], draft.tokens[pair[1]]
        if _may_be_token(draft, left + right):
            draft.add_merge(left, right)
            pairs.merge(*pair, draft.add_token(left + right))


def _may_be_token(draft: Draft, token: str) -> bool:
    """A new token must prove that its text is Arabic, or its merge would fire in other languages too."""
    content = draft.bytes_of(token)
    text = content.decode(errors="ignore")
    return (
        token not in draft.ids
        and bool(_ARABIC.search(text) or _ARABIC_FIRST_BYTE.search(content))
        and "<" not in text  # a byte token or <unk>
        and not _TWO_DIGITS.search(text)  # numbers stay digit by digit, as arithmetic needs
    )
