"""Tiny random models over the small base tokenizers."""

import json

import torch
import transformers

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.common.weights import Weights
from megatron_ara.config.embeddings import Embeddings
from megatron_ara.corpus.reader import Corpus
from megatron_ara.embeddings.initialise import init_embeddings

INPUT, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_model(base, folder, tied=True, padding=0, dtype=torch.float32, kind="llama", **settings):
    """Padding rows hold huge values, which would show in any row or logit that used them."""
    torch.manual_seed(0)
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), base.eos)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=base.size + padding, tie_word_embeddings=tied, initializer_range=0.2, **SHAPE | ids | settings
    )
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    model = auto.from_config(config).to(dtype).requires_grad_(False)
    head = model.get_output_embeddings()
    if head.bias is not None:
        head.bias.normal_()
    for tensor in (model.get_input_embeddings().weight, *head.parameters()):
        tensor[base.size :] = 1e4
    model.save_pretrained(folder)
    base.save(folder)
    return folder


def write_corpus(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return Corpus((str(path),))


def initialise(model, vocabulary, out, arabic=(), other=(), seed=1, **settings):
    summary = init_embeddings(arabic, other, model, vocabulary, out, Embeddings(**settings), seed)
    return summary, Weights(out)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pieces_by_hand(base: Vocabulary, extended: Vocabulary):
    tokens = map(extended.tokenizer.id_to_token, range(base.size, extended.size))
    return [[piece.id for piece in base.tokenizer.model.tokenize(token)] for token in tokens]
