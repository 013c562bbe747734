"""The recipe's `embeddings:` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megatron_ara.config.base import Count, RecipePath, Section

Method = Literal["fit", "pieces", "mean", "random", "wechsel"]
Weighting = Literal["softmax", "cosine"]
Vectors = Annotated[Annotated[str, Field(pattern="^hf://")] | RecipePath, Field(union_mode="left_to_right")]
"""A fastText .bin: a file, or hf://OWNER/NAME[/FILE] on the hub."""

_WECHSEL_KEYS = ("dictionary", "english_vectors", "arabic_vectors", "weighting", "neighbours", "temperature")


class Embeddings(Section):
    method: Method = "fit"
    tokens: Count = 100_000  # the most Arabic tokens that `fit` passes through the model

    dictionary: RecipePath | None = None  # English and Arabic, a pair a line
    english_vectors: Vectors | None = None  # trained on the corpus if absent
    arabic_vectors: Vectors | None = None
    weighting: Weighting = "softmax"
    neighbours: int = Field(default=10, gt=0)
    temperature: float = Field(default=0.1, gt=0)

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        if self.method == "wechsel" and self.dictionary is None:
            raise ValueError("wechsel needs a dictionary: a file of English and Arabic words, a pair a line")
        for key in _WECHSEL_KEYS:
            if self.method != "wechsel" and getattr(self, key) != Embeddings.model_fields[key].default:
                raise ValueError(f"{key} is a setting of wechsel, but the method is {self.method}")
        return self
