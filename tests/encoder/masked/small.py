"""A tiny ModernBERT, and transformers' own loss to check ours against."""

import json

import numpy as np
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, processors
from torch.nn.utils.rnn import pad_sequence

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.data.masking import Masker
from tests.tokenizer.bases import build_base

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "local_attention": 16,
    "global_attn_every_n_layers": 2,
}


def build_tokenizer(folder):
    build_base("modernbert", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[PAD]", AddedToken("[MASK]", lstrip=True, special=True)])
    tokenizer.add_tokens(["[unused0]"])
    frame = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", frame)
    names = {f"{name.lower()}_token": f"[{name}]" for name in ("CLS", "SEP", "MASK", "PAD")}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)
    fast.save_pretrained(folder)
    added = {number: token.__getstate__() for number, token in fast.added_tokens_decoder.items()}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))  # as transformers 4 wrote ModernBERT's
    return Vocabulary(folder)


def build_modernbert(folder, padding=0, dtype=torch.float32, **config):
    """Every tensor is random, norms and biases too, so that a misplaced one changes the logits."""
    vocabulary = build_tokenizer(folder)
    ids = dict.fromkeys(("bos_token_id", "cls_token_id"), vocabulary.bos)
    ids |= dict.fromkeys(("eos_token_id", "sep_token_id"), vocabulary.eos)
    ids |= {"vocab_size": vocabulary.size + padding, "pad_token_id": vocabulary.tokenizer.token_to_id("[PAD]")}
    torch.manual_seed(0)
    model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**SHAPE | ids | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.2)
        for tensor in (model.get_input_embeddings().weight, *model.decoder.parameters()):
            tensor[vocabulary.size :] = 1e4
    model.to(dtype).save_pretrained(folder)
    return folder


def random_pieces(folder, lengths, seed=0):
    masker, random = Masker.of(Vocabulary(folder), 0.3), np.random.default_rng(seed)
    return [masker.piece(random.choice(masker.ordinary, length), random) for length in lengths]


def padded_loss(model, pieces):
    """The mean over the labels of one padded batch."""

    def padded(rows, value):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=value)

    labels = padded([piece.labels for piece in pieces], -1)
    return model(
        input_ids=padded([piece.inputs for piece in pieces], model.config.pad_token_id),
        attention_mask=padded([np.ones_like(piece.inputs) for piece in pieces], 0),
        labels=labels.masked_fill(labels < 0, -100),
    ).loss
