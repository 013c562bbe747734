import json

import pytest

from megatron_ara.common.errors import UserError
from tests.corpus.cleaning import outcomes, prose, rows_in

QUESTION = "ما هي أطول سورة في القرآن"
CHOICE = "عمر بن الخطاب رضي الله عنه"
FORMS = {
    "test.jsonl": json.dumps({"question": {"stem": QUESTION, "choices": [{"text": CHOICE}]}}),
    "test.json": json.dumps({"data": [{"qas": [{"question": QUESTION, "answers": [CHOICE]}]}]}, indent=1),
    "test.csv": f"\ufeffID;Question;Option 1\r\n1;{QUESTION};{CHOICE}\r\n",
    "test.txt": f"{QUESTION}؟\n{CHOICE}\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_a_question_is_found_however_it_is_spelled_but_a_short_choice_is_not(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name], encoding="utf-8")
    texts = [f"{prose(0)} مَا هِيَ اطول سوره فى القران؟ {prose(1)}", f"{prose(2)} {CHOICE}", "ما هي أطول سورة في الكتاب"]
    assert outcomes(tmp_path, texts, benchmarks=[tmp_path / name]) == ["benchmark", "kept", "kept"]
    [dropped] = rows_in(tmp_path / "out" / "dropped")
    assert dropped["benchmark"] == str(tmp_path / name)
    assert dropped["benchmark_text"].startswith(QUESTION)


def test_most_of_a_text_or_a_long_part_of_it_is_an_overlap_and_a_shared_formula_is_not(tmp_path):
    (tmp_path / "test.txt").write_text(f"{prose(0, 30)}\n{prose(1, 500)}\n", encoding="utf-8")
    texts = [prose(0, 25), prose(0, 15), prose(1, 60), prose(1, 40)]  # each is the start of the longer text
    found = outcomes(tmp_path, texts, benchmarks=[tmp_path / "test.txt"])
    assert found == ["benchmark", "kept", "benchmark", "kept"]


def test_rows_that_cannot_be_looked_for_are_announced(tmp_path, capsys):
    rows = f"source,question\nhttps://example.org/a/b/c/d/e/f/g,من هو؟\nbook,{QUESTION}\n"
    (tmp_path / "test.csv").write_text(rows, encoding="utf-8")
    outcomes(tmp_path, [prose(0)], benchmarks=[tmp_path / "test.csv"])
    assert "1 of 2 rows are too short" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(None, "matches no file"), ("1\n0\n", "no text long enough")])
def test_a_useless_benchmark_is_refused_before_any_work(tmp_path, content, message):
    if content:
        (tmp_path / "test.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        outcomes(tmp_path, [prose(0)], benchmarks=[tmp_path / "test.txt"])
    assert not list(tmp_path.glob("*out*"))
