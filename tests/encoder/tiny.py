"""A tiny encoder, and made-up pairs that it cannot match until it is trained."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

ASKED = "كتاب مدرسة علم سفر زرع شعر بيت مدينة طريق سوق بحر جبل".split()  # noqa: SIM905
SAID = "مجلد معهد معرفة رحلة حقل قصيدة منزل بلدة درب متجر محيط قمة".split()  # noqa: SIM905


def build_encoder(folder, family="bert"):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ما", "أين", *ASKED, *SAID]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    inputs = ["input_ids", "attention_mask"]
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=inputs)
    fast.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(words), max_position_embeddings=32, **shape | ids)
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


def made_up_rows(passages=120):
    """A passage says, in other words, the three things that its two questions ask."""
    draw = random.Random(0)
    topics = sorted({tuple(sorted(draw.sample(range(len(ASKED)), 3))) for _ in range(passages)})
    return [
        {"question": " ".join([word, *(ASKED[at] for at in topic)]), "passage": " ".join(SAID[at] for at in topic)}
        for topic in topics
        for word in ("ما", "أين")
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
