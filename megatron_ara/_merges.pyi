from numpy.typing import ArrayLike

class Words:
    """Counts runs of `letters`, and runs of `signs` after up to three of `punctuation`, with any space before them."""

    def __init__(self, letters: str, signs: str, punctuation: str, longest: int) -> None: ...
    def add(self, text: str) -> None: ...
    def counts(self) -> list[tuple[str, int]]: ...

class Pairs:
    """The adjacent pairs of `symbols`, counted by `weights`. A negative symbol ends a word."""

    def __init__(self, symbols: ArrayLike, weights: ArrayLike, least: int) -> None: ...
    def pop(self) -> tuple[int, int] | None:
        """The commonest pair not popped before, if one occurs at least `least` times."""

    def merge(self, left: int, right: int, joined: int) -> None:
        """Replace the pair everywhere by the unused id `joined`."""
