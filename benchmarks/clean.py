"""`megatron-ara clean` beside datatrove: speed, planted duplicates found, and documents dropped for quality.

    pip install datatrove spacy nltk 'xxhash<4'
    python benchmarks/clean.py CORPUS... --every 20

All three run on one core over the same plain JSON Lines: every Nth document, and then edited copies of some.
`clean` is timed from the command line, start-up included; datatrove's imports and set-up are left out.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import orjson

from megatron_ara.cli.output import print_table
from megatron_ara.corpus.reader import Corpus

EDITS = {f"{percent}% of words changed": percent / 100 for percent in (1, 2, 3, 5)}
KINDS = [*EDITS, "a header and a footer", "respelled and vowelled", "half is new (no duplicate)"]
FEWEST_WORDS = 100  # of a document that is copied


def edited(text: str, kind: str, generator: random.Random) -> str:
    words = text.split(" ")
    if kind == "a header and a footer":
        return f"نقلا عن موقع آخر\n{text}\nانتهى الخبر رقم {generator.randrange(10**6)}"
    if kind == "respelled and vowelled":
        return text.translate({ord(old): new for old, new in zip("أإىة", "اايه", strict=True)}).replace("ب", "بَ")
    if kind in EDITS:
        places = generator.sample(range(len(words)), round(EDITS[kind] * len(words)))
    else:
        places = list(range(len(words) // 2, len(words)))
    for place in places:
        words[place] = "".join(generator.choices("بتثجحخدذرزسشصضعغفقكلمن", k=5))
    return " ".join(words)


def write_rows(rows: list[dict], file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"".join(orjson.dumps(row | {"id": str(at)}) + b"\n" for at, row in enumerate(rows)))


def write_input(paths: list[str], every: int, planted: int, file: Path) -> list[dict]:
    rows = [
        {"text": text, "source": path.name.partition(".")[0]}
        for path in Corpus(tuple(paths)).files()
        for text in islice(Corpus((str(path),)).texts(), 0, None, every)
    ]
    write_rows(rows, file)
    *_, kept = run_ours(file, file.parent.with_name("unplanted"))  # a copy of a duplicate would always count as found
    long = [at for at in sorted(map(int, kept)) if FEWEST_WORDS <= rows[at]["text"].count(" ") <= 20 * FEWEST_WORDS]
    arabic = [at for at in long if " ال" in rows[at]["text"]]
    generator = random.Random(0)
    for turn, at in enumerate(generator.sample(arabic, min(planted, len(arabic)))):
        kind = KINDS[turn % len(KINDS)]
        rows.append({"text": edited(rows[at]["text"], kind, generator), "source": kind, "original": str(at)})
    write_rows(rows, file)
    return rows


def ids_in(folder: Path, pattern: str = "*.jsonl") -> set[str]:
    rows = (orjson.loads(line) for file in folder.rglob(pattern) for line in file.read_bytes().splitlines())
    return {row.get("record", row)["id"] for row in rows}


def run_ours(source: Path, out: Path) -> tuple[float, set[str], set[str]]:
    """CPU seconds, and the ids of the documents that passed the filters and of those that were kept."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "megatron_ara", "clean", str(source), "--out", str(out), "--workers", "1"]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    kept = ids_in(out / "kept")
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, kept | ids_in(out / "dropped", "*duplicate.jsonl"), kept


def run_datatrove(source: Path, out: Path, lean: bool) -> tuple[float, set[str], set[str]]:
    """Gopher's filters and MinHash as FineWeb has them, on Arabic words. `lean` splits at spaces instead."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup, filters
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WhitespaceTokenizer, load_word_tokenizer

    class Split(WhitespaceTokenizer):
        def word_tokenize(self, text: str) -> list[str]:
            return text.split()

    words = Split() if lean else load_word_tokenizer("ar")
    words.word_tokenize("مرحبا")
    passed, signatures, pairs, remove, kept = (str(out / name) for name in ("passed", "1", "2", "3", "kept"))
    repetition = filters.GopherRepetitionFilter(language=words)
    # Its English stop words and its 50-word minimum would drop most Arabic, and leave less to hash.
    quality = filters.GopherQualityFilter(min_doc_words=None, min_stop_words=None, language=words)
    first = [JsonlReader(str(source)), repetition, quality, JsonlWriter(passed, compression=None)]
    stages = [
        ([*first, dedup.MinhashDedupSignature(signatures, language=words)], 1),
        ([dedup.MinhashDedupBuckets(signatures, pairs)], dedup.MinhashConfig().num_buckets),
        ([dedup.MinhashDedupCluster(pairs, remove)], 1),
        ([JsonlReader(passed), dedup.MinhashDedupFilter(remove), JsonlWriter(kept, compression=None)], 1),
    ]
    start = time.process_time()
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=str(out / "logs" / str(number))).run()
    return time.process_time() - start, ids_in(Path(passed)), ids_in(Path(kept))


def shares(rows: list[dict], passed: set[str], kept: set[str]) -> dict[str, str]:
    """Of each source, the documents that filters dropped; of each kind of copy, the pairs that lost a member."""
    hits: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for at, row in enumerate(rows):
        pair = {str(at), row.get("original")}
        if "original" not in row:
            name, hit = f"dropped for quality: {row['source']}", str(at) not in passed
        elif pair <= passed:
            name, hit = f"copies removed: {row['source']}", not pair <= kept
        else:
            continue
        hits[name] += hit
        totals[name] += 1
    return {name: f"{hits[name] / total:.1%} of {total:,}" for name, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take one document in this many")
    parser.add_argument("--planted", type=int, default=7000, help="the most copies to add")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "input", "corpus.jsonl")
        rows = write_input(arguments.corpus, arguments.every, arguments.planted, file)
        megabytes = file.stat().st_size / 1e6
        results = {"clean": run_ours(file.parent, Path(scratch, "ours"))}
        for name, lean in {} if arguments.no_peer else {"datatrove": False, "datatrove, lean": True}.items():
            results[name] = run_datatrove(file.parent, Path(scratch, f"peer-{lean}"), lean)
    columns = [
        {"MB per CPU second": megabytes / seconds} | shares(rows, passed, kept)
        for seconds, passed, kept in results.values()
    ]
    table = [[name, *(column.get(name) for column in columns)] for name in columns[0]]
    print_table(["", *results], table, f"{len(rows):,} documents, {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
