"""A resumed run against an unbroken one."""

import pytest
import torch

from tests.engine.support import saved_tensors
from tests.ranks import on_ranks
from tests.tiny import losses, train

TWENTY_STEPS = ["pretrain.stages.a.tokens=2320", "pretrain.stages.b.tokens=3840"]


@pytest.mark.parametrize("precision, stops", [("fp32", [10]), ("bf16", [4, 13])])
def test_stops_within_a_stage_and_at_its_end_change_no_bit(recipe, tmp_path, precision, stops):
    settings = [*TWENTY_STEPS, f"precision={precision}"]
    whole = train(recipe, tmp_path / "whole", *settings)
    for stop in stops:
        assert len(train(recipe, tmp_path / "parts", *settings, f"pretrain.stop_at_step={stop}")) == stop
    assert losses(train(recipe, tmp_path / "parts", *settings)) == losses(whole)
    assert len(whole) == 20
    torch.testing.assert_close(saved_tensors(tmp_path / "parts"), saved_tensors(tmp_path / "whole"), atol=0, rtol=0)


def test_every_step_can_run_in_another_layout(recipe, unbroken, tmp_path):
    layouts = [(2, "{}"), (1, "{}"), (4, "{tensor: 2}"), (2, "{pipeline: 2, interleave: 2}"), (2, "{context: 2}")]
    for step, (ranks, layout) in enumerate(layouts, 1):
        metrics = on_ranks(ranks, train, recipe, tmp_path, f"parallel={layout}", f"pretrain.stop_at_step={step}")[0]
        assert len(metrics) == step
    assert losses(metrics) == pytest.approx(losses(unbroken), abs=1e-5)
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(recipe.parent / "unbroken"), atol=1e-4, rtol=0)
