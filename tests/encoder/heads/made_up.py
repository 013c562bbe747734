"""Tiny encoders with subword tokenizers, and model-written examples that their heads can learn."""

import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

GOOD, BAD = ["جميل", "رائع", "ممتاز"], ["سيئ", "رديء", "ممل"]
PLAIN = ["زار", "في", "من", "أمس", "ثم", "عاد", "إلى", "كان"]
PLACES, FIRST_NAMES, LAST_NAMES = ["دمشق", "عمان", "تونس"], ["خالد", "ليلى"], ["حداد", "نجار"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]


def build_tokenizer(byte_level):
    """The byte-level one drops vowel marks and commas, as a model trained on strictly cleaned text does."""
    words = GOOD + BAD + PLAIN + PLACES + FIRST_NAMES + LAST_NAMES + ["أين"]
    if byte_level:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.Replace(Regex("[\u064b-\u0652،]"), "")
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(words, trainer)
    else:
        split = PLACES + LAST_NAMES
        pieces = [word[:2] if word in split else word for word in words] + [f"##{word[2:]}" for word in split]
        vocabulary = {piece: at for at, piece in enumerate(dict.fromkeys(SPECIAL + pieces))}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def build_encoder(folder, family):
    tokenizer = build_tokenizer(byte_level=family == "modernbert")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    shape = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=64, **shape | ids
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    for name, parameter in model.named_parameters():
        if "position_embeddings" in name:  # or a word is hard to tell from its place
            parameter.data *= 0.1
    model.save_pretrained(folder)
    return folder


def reviews(count=200):
    draw = random.Random(0)
    return [
        {"text": " ".join(draw.sample(draw.sample(PLAIN, 3) + draw.sample(words, 2), 5)), "label": label}
        for _ in range(count // 2)
        for words, label in ((GOOD, "good"), (BAD, "bad"))
    ]


def sentences(count=150):
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        pieces = [[(word, "O")] for word in draw.sample(PLAIN, 4)] + [[(draw.choice(PLACES), "B-LOC")]]
        pieces.append([(draw.choice(FIRST_NAMES), "B-PER"), (draw.choice(LAST_NAMES), "I-PER")])
        tagged = [pair for piece in draw.sample(pieces, len(pieces)) for pair in piece]
        rows.append({"tokens": [word for word, _ in tagged], "ner_tags": [tag for _, tag in tagged]})
    return rows


def questions(count=150):
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        before, after = (" ".join(draw.choices(PLAIN, k=draw.randint(1, 20))) for _ in range(2))
        answer = {"text": draw.choice(PLACES), "answer_start": len(before) + 1}
        rows.append({"context": f"{before} {answer['text']} {after}", "question": "أين كان", "answers": [answer]})
    return rows


ROWS = {"classification": reviews, "ner": sentences, "qa": questions}
