from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ara.common.errors import UserError
from megatron_ara.config.load import load_recipe
from megatron_ara.config.recipe import Source
from megatron_ara.config.training import Stage
from megatron_ara.data.mixture import stage_weights, take_turns

FALCON = load_recipe(Path(__file__).parents[2] / "examples" / "falcon_arabic_7b.yaml")


def sources(*names):
    return {name: Source(path=name, language=name.split("_")[0], category=name.split("_")[1]) for name in names}


def test_the_example_is_the_papers_recipe():
    stages = FALCON.pretrain.stages
    assert sum(stage.tokens for stage in stages) == 566_680_000_000
    assert [stage.seq_len // 1024 for stage in stages] == [8, 8, 8, 8, 16, 32, 32]
    assert FALCON.tokenizer.new_tokens == 32768
    for stage in stages:
        assert sum(stage.shares.category.values()) == pytest.approx(100, abs=0.02)
        assert sum(stage.shares.language.values()) == pytest.approx(stage.tokens / 1e9)


@pytest.mark.parametrize("stage", FALCON.pretrain.stages, ids=lambda stage: stage.name)
def test_each_of_the_papers_stages_is_realised_within_half_a_point(stage):
    sizes = dict(zip(FALCON.sources, np.random.default_rng(0).integers(10**8, 10**11, 99).tolist(), strict=False))
    turns = take_turns(stage_weights(stage, FALCON.sources, sizes), {}, 10_000)
    categories = Counter(FALCON.sources[name].category for name in turns)
    for category, percent in stage.shares.category.items():
        assert categories[category] / 100 == pytest.approx(percent, abs=0.5)
    arabic = sum(FALCON.sources[name].language == "ar" for name in turns)
    assert arabic / 100 == pytest.approx(100 * stage.shares.language["ar"] / (stage.tokens / 1e9), abs=0.5)


def test_sources_in_one_cell_keep_the_ratio_of_their_sizes():
    sizes = {"ar_web_1": 100, "ar_web_2": 300, "en_web": 5, "fr_web": 15}
    weights = stage_weights(Stage(shares={"language": {"ar": 40, "other": 60}}), sources(*sizes), sizes)
    assert weights == pytest.approx({"ar_web_1": 0.1, "ar_web_2": 0.3, "en_web": 0.15, "fr_web": 0.45})


@pytest.mark.parametrize(
    "shares, message",
    [
        ({"language": {"ar": 45, "en": 55}, "category": {"web": 10, "code": 90}}, "cannot meet"),
        ({"language": {"ar": 1}, "category": {"code": 1}}, "cannot meet"),
        ({"category": {"webb": 1}}, "category 'webb', but no source has it; did you mean 'web'"),
    ],
)
def test_shares_that_cannot_be_met_are_refused(shares, message):
    sizes = {"ar_web": 1, "en_web": 1, "en_code": 1}
    with pytest.raises(UserError, match=message):
        stage_weights(Stage(shares=shares), sources(*sizes), sizes)


def test_a_thousandth_gets_its_turns():
    assert Counter(take_turns({"a": 0.999, "b": 0.001}, {}, 10_000)) == {"a": 9990, "b": 10}


@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=8), st.integers(0, 200), st.integers(1, 200))
def test_turns_never_run_ahead_of_their_share_and_do_not_depend_on_the_batch(raw, first, second):
    weights = {str(at): weight / sum(raw) for at, weight in enumerate(raw)}
    head, whole = take_turns(weights, {}, first), take_turns(weights, {}, first + second)
    assert head + take_turns(weights, Counter(head), second) == whole
    assert all(count < weights[name] * len(whole) + 1 for name, count in Counter(whole).items())
