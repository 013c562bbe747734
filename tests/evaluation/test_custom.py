import json
import random

import pytest
from pydantic import ValidationError

from megatron_ara.common.errors import UserError
from tests.evaluation.models import Scripted, oracle, scored, write_rows

QUESTIONS = [("عاصمة مصر؟", ["دمشق", "القاهرة", "عمان"], 1), ("عاصمة سوريا؟", ["دمشق", "تونس"], 0)]
QUESTIONS += [("عاصمة عمان؟", ["فاس", "صور", "مسقط"], 2)]
REVIEWS = "text,label\nممتاز,1\nسيئ,-1\nرائع,1\nجميل,1\n"


def own(model, folder, **task):
    return scored(model, folder, custom={"mine": task})


@pytest.mark.parametrize("score", ["letter", "text"])
@pytest.mark.parametrize(
    "answer",
    [
        lambda _, at: at,
        lambda _, at: float(at),
        lambda _, at: str(at + 1),
        lambda _, at: "abc"[at],
        lambda _, at: "ابج"[at],
        list.__getitem__,
    ],
)
def test_every_way_of_writing_the_answer_gives_the_same_gold(answer, score, tmp_path):
    rows = [{"question": text, "choices": options, "answer": answer(options, at)} for text, options, at in QUESTIONS]
    model = oracle([(text, "أبج"[at] if score == "letter" else options[at]) for text, options, at in QUESTIONS])
    file = write_rows(tmp_path / "a.jsonl", rows)
    result, records = own(model, tmp_path, kind="multiple_choice", path=file, score=score)["mine"]
    assert (result.headline[0], result.subset, [record["gold"] for record in records]) == (100, False, [1, 0, 2])


def test_answers_that_read_two_ways_are_refused_until_the_way_is_named(tmp_path):
    file = write_rows(
        tmp_path / "a.jsonl", [{"question": "؟", "choices": ["س", "ص", "ع"], "answer": n} for n in (1, 2)]
    )
    with pytest.raises(UserError, match="`answer_is` to index or number"):
        own(None, tmp_path, kind="multiple_choice", path=file)
    _, records = own(Scripted(lambda _: -1), tmp_path, kind="multiple_choice", path=file, answer_is="number")["mine"]
    assert [record["gold"] for record in records] == [0, 1]


def test_an_empty_option_is_not_shown_and_does_not_move_the_answer(tmp_path):
    (file := tmp_path / "a.csv").write_text("Question,A,B,C,Answer\nعاصمة مصر؟,دمشق,,القاهرة,C\n", encoding="utf-8")
    _, (record,) = own(Scripted(lambda _: -1), tmp_path, kind="multiple_choice", path=file)["mine"]
    assert record["prompt"].endswith("عاصمة مصر؟\nأ. دمشق\nب. القاهرة\nالإجابة:") and record["gold"] == 1


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (REVIEWS, "utf-8"),
        ("\ufeff" + REVIEWS.replace("\n", "\r\n\r\n"), "utf-8"),
        (REVIEWS.replace(",", "; ").title(), "utf-8"),
        (REVIEWS, "windows-1256"),
        ("Reviews, March 2024\n" + REVIEWS.replace("1\n", "1.0\n"), "utf-8"),
        (REVIEWS.replace("-1", "−١"), "utf-8"),
    ],
)
def test_classification_by_hand_from_a_file_as_people_save_it(content, encoding, tmp_path):
    (file := tmp_path / "a.csv").write_bytes(content.encode(encoding))
    model = Scripted(lambda request: -1.0 if request.continuation == " إيجابي" else -9.0)
    labels = {"1": "إيجابي", "-1": "سلبي"}
    score, records = own(model, tmp_path, kind="classification", path=file, labels=labels, encoding=encoding)["mine"]
    assert {name: e[0] for name, e in score.metrics.items()} == {"macro_f1": pytest.approx(100 * 3 / 7), "acc_norm": 75}
    assert records[0]["prompt"].endswith("إيجابي، سلبي\n\nالنص: ممتاز\nالتصنيف:")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "polarity"}, "row 1: no column 'polarity' among text, label"),
        ({"labels": {"1": "جيد", "0": "عادي"}}, "row 2: the label '-1' is not under `labels`"),
        ({"prompt": "{txt}"}, "no column 'txt'"),
        ({"encoding": "arabic-ish"}, "unknown encoding"),
    ],
)
def test_mistakes_are_named(settings, message, tmp_path):
    (file := tmp_path / "a.csv").write_text(REVIEWS, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        own(None, tmp_path, kind="classification", path=file, **settings)


def test_stray_spellings_of_a_label_are_one_class(tmp_path):
    labels = ["good", "GOOD", "good.", "good", "bad"]
    file = write_rows(tmp_path / "a.jsonl", [{"text": "نص", "label": label} for label in labels])
    _, records = own(Scripted(lambda _: -1), tmp_path, kind="classification", path=file)["mine"]
    assert records[0]["choices"] == ("bad", "good") and [record["gold"] for record in records] == [1, 1, 1, 1, 0]


def test_translation_from_files_aligned_by_line(tmp_path):
    files = {"source": tmp_path / "en.txt", "reference": tmp_path / "ar.txt"}
    files["source"].write_bytes("\ufeffThe river\u2028rises.\r\nShe reads.\r\n".encode())
    files["reference"].write_text("ينبع النهر.\nهي تقرأ.", encoding="utf-8")
    model = oracle([("إلى العربية.\n\nالنص: The river\u2028rises.\n", "ينبع النهر."), ("She reads.", "هي تقرأ.")])
    score, _ = own(model, tmp_path, kind="translation", line_files=files)["mine"]
    assert [estimate[0] for estimate in score.metrics.values()] == pytest.approx([100, 100])
    files["reference"].write_text("ينبع النهر.\n\nهي تقرأ.", encoding="utf-8")
    with pytest.raises(UserError, match="has 3 lines for the 2 rows"):
        own(None, tmp_path, kind="translation", line_files=files)


@pytest.fixture
def squad(tmp_path):
    draw = random.Random(0)
    towns = ["".join(draw.choices("بتثجحخدذرزسشصض", k=6)) for _ in range(60)]
    paragraphs = [
        {
            "context": f"بنيت {town} سنة {1000 + at}." + " كلام" * draw.randint(5, 30),
            "qas": [{"question": f"متى بنيت ال{town}؟", "answers": [{"text": str(1000 + at), "answer_start": 0}]}],
        }
        for at, town in enumerate(towns)
    ]
    paragraphs[0]["qas"].append({"question": "من بناها؟", "answers": [], "is_impossible": True})
    (file := tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}, indent=1))
    return file


def reader():
    """Finds the year in the prompt, so it is right only if the question's passage is shown."""

    def reply(request):
        town = request.prompt.rpartition("متى بنيت ال")[2][:6]
        return request.prompt.partition(f"بنيت {town} سنة ")[2][:4]

    return Scripted(reply)


def test_long_contexts_have_their_length_and_hold_the_passage_at_any_depth(squad, tmp_path):
    task = {"kind": "qa", "path": squad, "lengths": [300, "1K"], "retrieve": 2, "max_tokens": 8}
    results = scored(reader(), tmp_path, tasks="long_context", custom={"towns": task})
    assert list(results) == [f"towns_{n}{how}" for n in (300, 1024) for how in ("", "_retrieved")] + ["long_context"]
    assert [score.headline[0] for score, _ in results.values()] == [100] * 5
    for length in (300, 1024):
        score, records = results[f"towns_{length}"]
        assert score.notes == ("subset: left out 1 questions with no answer",)
        assert all(0.85 * length < len(record["prompt"].split()) <= length - 8 for record in records)
        depths = [record["prompt"].index(record["references"][0]) / len(record["prompt"]) for record in records]
        assert min(depths) < 0.1 and max(depths) > 0.8
        assert {record["prompt"].count(" سنة ") for record in results[f"towns_{length}_retrieved"][1]} == {2}


def test_a_length_that_the_file_cannot_fill_is_refused(squad, tmp_path):
    with pytest.raises(UserError, match=r"contexts of \d+ to 1,\d+ tokens"):
        own(model := reader(), tmp_path, kind="qa", path=squad, lengths=[300, "64K"])
    assert not model.asked
    with pytest.raises(ValidationError, match="give its `lengths`"):
        own(None, tmp_path, kind="qa", path=squad, retrieve=2)


def test_flat_question_rows(tmp_path):
    rows = [
        {"context": "في القاهرة", "question": "أين؟", "answers": {"text": ["مصر", "القاهرة"], "answer_start": [0, 3]}}
    ]
    score, _ = own(Scripted(lambda _: " قاهرة."), tmp_path, kind="qa", path=write_rows(tmp_path / "a.jsonl", rows))[
        "mine"
    ]
    assert [estimate[0] for estimate in score.metrics.values()] == [100, 100]
