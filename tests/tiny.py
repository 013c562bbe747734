"""Tiny models, corpora and recipes."""

import json
import random

import torch
import transformers
import yaml

from megatron_ara.common.logs import read_lines
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.config.load import load_recipe
from megatron_ara.pipeline.run import run
from tests.tokenizer.bases import ENGLISH, arabic_documents, build_base

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,  # not hidden / heads
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
}


def build_model(folder, family="llama", tokenizer="llama3", dtype=torch.float32, padding=0, **config):
    """Every tensor is random, norms and biases too, so that a misplaced one changes the logits."""
    folder.mkdir(parents=True)
    build_base(tokenizer, folder)
    vocabulary = Vocabulary(folder)
    ids = {"vocab_size": vocabulary.size + padding, "bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.eos}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHAPE | ids | config)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
        for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
            matrix.weight[vocabulary.size :] = 1e4
    model.to(dtype).save_pretrained(folder)
    return folder


def write_corpus(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def english_documents(count=300, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(ENGLISH.split(), k=draw.randint(1, 14))) for _ in range(count)]


def write_recipe(folder, model=None, **changes):
    """Five steps of eight sequences, in two stages of different lengths and mixtures."""
    write_corpus(folder / "ar.jsonl", arabic_documents())
    write_corpus(folder / "en.jsonl", english_documents())
    recipe = {
        "out": "out",
        "base_model": str(model or build_model(folder / "base", tie_word_embeddings=True)),
        "precision": "fp32",
        "sources": {name: {"path": f"{name}.jsonl", "language": name} for name in ("ar", "en")},
        "logging": {"tensorboard": False},
        "eval": {"held_out_bytes": 300},
        "pretrain": {
            "optimizer": {"lr": 1e-3, "warmup_steps": 2, "clip_grad": 0.5},
            "stages": [
                {"name": "a", "tokens": 3 * 8 * 29, "batch_tokens": 8 * 29, "seq_len": 29, "mix": {"ar": 1, "en": 3}},
                {"name": "b", "tokens": 2 * 8 * 48, "batch_tokens": 8 * 48, "seq_len": 48, "decay": True},
            ],
        },
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | changes))
    return folder / "recipe.yaml"


def train(recipe, out, *overrides, only="pretrain"):
    """Run the recipe into `out`, and return its metrics."""
    run(load_recipe(recipe, [f"out={out}", *overrides]), only)
    return read_lines(out / "pretrain" / "metrics.jsonl")


def losses(metrics):
    return [line["loss"] for line in metrics]
