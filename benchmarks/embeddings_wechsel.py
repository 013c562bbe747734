"""Our WECHSEL beside the `wechsel` package: the same rows, and the CPU time and memory to get them.

pip install --no-deps --target PEER wechsel gensim smart_open wrapt nltk scikit-learn scipy joblib \\
    threadpoolctl narwhals
PYTHONPATH=PEER python benchmarks/embeddings_wechsel.py --model MODEL --tokenizer DIR --dictionary FILE \\
    --english-vectors FILE --arabic-vectors FILE

With --random-model in place of --model and --tokenizer, it makes a tied model of 131,072 tokens and 32,768 more from
the words of the vectors. Each side runs in a process of its own; imports and the reading of vectors are counted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

INPUT = "model.embed_tokens.weight"


def random_model(options, folder, old=131_072, new=32_768, width=576):
    """A vocabulary of whole words and pairs of words. Only its size bears on the time."""
    import itertools

    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from megatron_ara.embeddings.word_vectors import load_vectors

    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = dict.fromkeys(sorted(split.alphabet()))
    for name, vectors, size in (
        ("model", options.english_vectors, old),
        ("tokenizer", options.arabic_vectors, old + new),
    ):
        words = load_vectors(vectors).words
        texts = itertools.chain(words, map("".join, itertools.product(words[:1000], repeat=2)))
        while len(tokens) < size:
            tokens[split.pre_tokenize_str(next(texts))[0][0]] = None
        tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
        (folder / name).mkdir()
        tokenizer.save(str(folder / name / "tokenizer.json"))
    torch.manual_seed(0)
    save_file({INPUT: torch.randn(old, width)}, folder / "model" / "model.safetensors")
    (folder / "model" / "config.json").write_text(json.dumps({"vocab_size": old, "tie_word_embeddings": True}))


def run_peer(options, out):
    """It is given the new tokens alone, so that it does not spend time on the old rows as it otherwise would."""
    import fasttext
    import torch
    import wechsel
    from safetensors.torch import load_file
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    # The package solves Procrustes in FP32, whose rounding moves the weak directions of small vectors; ours is FP64.
    solve = wechsel.orthogonal_procrustes
    wechsel.orthogonal_procrustes = lambda *sides: solve(*(side.astype("float64") for side in sides))
    old, extended = (Tokenizer.from_file(f"{folder}/tokenizer.json") for folder in (options.model, options.tokenizer))
    ids = range(old.get_vocab_size(), extended.get_vocab_size())
    new = Tokenizer(models.BPE({extended.id_to_token(number): place for place, number in enumerate(ids)}, []))
    new.decoder = extended.decoder
    old, new = (PreTrainedTokenizerFast(tokenizer_object=tokenizer) for tokenizer in (old, new))
    vectors = (fasttext.load_model(str(file)) for file in (options.english_vectors, options.arabic_vectors))
    matrix = load_file(f"{options.model}/model.safetensors")[INPUT].float().numpy()
    rows, info = wechsel.WECHSEL(*vectors, bilingual_dictionary=str(options.dictionary)).apply(old, new, matrix)
    neighbours = [info.sources.get(token, [()])[0] for token in new.convert_ids_to_tokens(range(len(ids)))]
    torch.save((torch.from_numpy(rows), neighbours), out)


def measure(name, command):
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    print(f"{name}: {usage.ru_utime + usage.ru_stime:.1f} CPU s, peak {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


def compare(ours, theirs):
    """Tokens such as "the" and " the" share a vector. Where the last place splits them, either choice is right."""
    import torch
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    rows, neighbours = torch.load(theirs)
    tokenizer = Tokenizer.from_file(str(ours / "tokenizer.json"))
    old = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size() - len(rows)))
    texts = {token: tokenizer.decoder.decode([token]).strip() for token in old}
    alike = Counter(texts.values())
    chosen = [[texts[token] for token in tokens] for tokens in neighbours]
    found = torch.tensor([bool(its) for its in chosen])
    split = torch.tensor([bool(its) and its.count(its[-1]) < alike[its[-1]] for its in chosen])
    mine = load_file(ours / "model.safetensors")[INPUT][-len(rows) :]
    same = torch.isclose(mine.float(), rows, rtol=torch.finfo(mine.dtype).eps, atol=1e-4).all(1)
    for name, kind in (("with no tie", found & ~split), ("with a tie for the last neighbour", split)):
        print(f"rows {name}: {int(same[kind].sum()):,} of {int(kind.sum()):,} agree to 1e-4 and the dtype's rounding")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    files = ("dictionary", "english-vectors", "arabic-vectors")
    for name in (*files, "model", "tokenizer"):
        parser.add_argument(f"--{name}", type=Path, required=name in files)
    parser.add_argument("--random-model", action="store_true")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return {"model": random_model, "peer": run_peer}[options.part[0]](options, Path(options.part[1]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.random_model:  # in a child, since a process starts with its parent's peak memory
            subprocess.check_call([sys.executable, *sys.argv, "--part", "model", scratch])
            options.model, options.tokenizer = folder / "model", folder / "tokenizer"
        given = [f"--{name}={getattr(options, name.replace('-', '_'))}" for name in (*files, "model", "tokenizer")]
        measure("ours", [Path(__file__).parents[1] / "tools" / "wechsel_init.py", *given, "--out", folder / "ours"])
        measure("wechsel", [__file__, *given, "--part", "peer", folder / "peer.pt"])
        return compare(folder / "ours", folder / "peer.pt")


if __name__ == "__main__":
    main()
