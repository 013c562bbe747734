"""What the tokens of an extended vocabulary are made of."""

from megatron_ara.common.errors import UserError
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.tokenizer.draft import Draft


def token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    """The bytes of every id, with any leading space. They may hold part of a character; an unused id has none."""
    draft = Draft(vocabulary)
    literal = {token["content"] for token in draft.spec["added_tokens"]}
    tokens = (draft.tokens.get(number, "") for number in range(draft.size))
    return [token.encode() if token in literal else draft.bytes_of(token) for token in tokens]


def old_pieces(base: Vocabulary, extended: Vocabulary) -> list[list[int]]:
    """Item i is the base ids that spell the new id `base.size + i`; it is empty for a byte that the base drops."""
    old, new = Draft(base), Draft(extended)
    for token, number in old.ids.items():
        if new.ids.get(token) != number:
            raise UserError(
                f"the tokenizer in {extended.folder} does not extend the one in {base.folder} (id {number} differs): "
                "run extend-tokenizer on this model"
            )
    literal = {token["content"] for token in new.spec["added_tokens"]}
    tokens = (new.tokens.get(number, "") for number in range(old.size, new.size))
    model = base.tokenizer.model
    return [[piece.id for piece in model.tokenize(old.spell(token) if token in literal else token)] for token in tokens]
