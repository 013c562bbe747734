from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ara.common.errors import UserError
from megatron_ara.config.load import load_recipe
from megatron_ara.config.training import Stage

RECIPE = """\
out: runs/a
base_model: org/model
sources:
  web: {path: data/*.jsonl, language: Arabic, category: Web}
  nordic: {path: [hf://datasets/org/name, /data/b.txt], language: no}
clean:
tokenizer: {new_tokens: 8K}
pretrain:
  batch_tokens: 8M
  optimizer: {lr: 1e-4}
  stages:
    - {name: 1.10, tokens: 29.55B, seq_len: 8K, mix: {web: 45%, nordic: 55%}}
    - name: decay
      tokens: 2,000,000
      decay: yes
"""


@pytest.fixture
def load(tmp_path):
    def load(text=RECIPE, *overrides):
        (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_values_mean_what_people_mean(load, tmp_path):
    recipe = load()
    first, last = recipe.pretrain.stages
    assert (first.name, first.tokens, first.seq_len, first.mix) == (
        "1.10",
        29_550_000_000,
        8192,
        {"web": 45, "nordic": 55},
    )
    assert (last.tokens, last.decay) == (2_000_000, True)
    assert (recipe.pretrain.batch_tokens, recipe.pretrain.optimizer.lr) == (8_388_608, 0.0001)
    assert [(source.language, source.category) for source in recipe.sources.values()] == [
        ("ar", "web"),
        ("no", "other"),
    ]
    assert recipe.sources["web"].path == (str(tmp_path / "data/*.jsonl"),)
    assert recipe.sources["nordic"].path == ("hf://datasets/org/name", "/data/b.txt")
    assert (recipe.out, recipe.base_model) == (tmp_path / "runs/a", "org/model")
    assert recipe.clean and recipe.embeddings


@pytest.mark.parametrize(
    "saved",
    [
        ("\ufeff" + RECIPE).encode(),
        RECIPE.replace("\n", "\r\n").encode(),
        RECIPE.encode("utf-16"),
        ("# وصفة\n---\n" + RECIPE.replace("\n", "  \n\n")).encode(),
    ],
)
def test_the_way_the_file_was_saved_does_not_matter(load, saved):
    assert load(saved) == load()


def test_overrides_reach_any_key_and_their_paths_start_from_the_working_folder(load, tmp_path):
    changes = [
        "out=here",
        "pretrain.stages.1.10.tokens=1K",
        "pretrain.stages.1.seq_len=1K",
        "parallel.tensor=2",
        "clean=null",
    ]
    recipe = load(RECIPE, *changes)
    assert (recipe.out, recipe.parallel.tensor, recipe.clean) == (Path.cwd() / "here", 2, None)
    assert (recipe.pretrain.stages[0].tokens, recipe.pretrain.stages[1].seq_len) == (1000, 1024)
    assert recipe.sources["web"].path == (str(tmp_path / "data/*.jsonl"),)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("batch_tokens", "batch_token", "line 9: pretrain: unknown key 'batch_token'; did you mean 'batch_tokens'"),
        ("tokenizer:", "Tokeniser:", "line 7: unknown key 'Tokeniser'; did you mean 'tokenizer'"),
        ("out: runs/a\n", "", "out: this key is required"),
        ("29.55B", "lots", "line 12: pretrain.stages.0.tokens: 'lots' is not a count"),
        ("2,000,000", "2,5B", "'2,5B' is not a count"),
        ("45%", "-1", "mix.web: Input should be greater than or equal to 0"),
        ("45%", "nan", "mix.web: Input should be a finite number"),
        ("45%, nordic: 55%", "0", "at least one share must be above zero"),
        ("web: 45%", "wbe: 45", "mixes in 'wbe', no source; did you mean 'web'"),
        ("Arabic", "fr", "give one of them 'language: ar'"),
        ("name: decay", "name: 1.10", "two stages are named '1.10'"),
        ("decay: yes", "train: new_rows", "only the first stage"),
        ("  nordic:", "  ../up:", "a name is made of"),
        ("clean:", "out: again", "line 6: each key must be a plain name that stands once"),
        ("  batch_tokens", "\tbatch_tokens", "line 9: not YAML.*not tabs"),
        ("out: ", "out:\xa0", "no-break space"),
        ("clean:", "clean: true", "line 6: clean: expected keys and values"),
        ("clean:", "clean: &a [*a]", "levels deep"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, old, new, message):
    with pytest.raises(UserError, match=message):
        load(RECIPE.replace(old, new))


@pytest.mark.parametrize(
    "override, message",
    [
        ("seed", "write key.path=value"),
        ("parallel.tensr=2", "parallel.tensr=2: parallel: unknown key 'tensr'"),
        ("pretrain.stages.decy.tokens=1", "did you mean 'decay'"),
        ("out.inner=1", "out is a single value"),
    ],
)
def test_a_mistaken_override_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(RECIPE, override)


@given(st.integers(1, 10**6))
def test_budgets_are_decimal_and_lengths_binary(number):
    stage = Stage(tokens=f"{number / 1000:.3f}B", batch_tokens=f"{number}k")
    assert (stage.tokens, stage.batch_tokens) == (number * 10**6, number * 1024)
