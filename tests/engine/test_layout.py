"""What a layout or a precision is refused for. The GPUs here are only described."""

from dataclasses import replace

import pytest
import torch

from megatron_ara.common.errors import UserError
from megatron_ara.config.training import Parallel
from megatron_ara.engine import layout
from megatron_ara.engine.architecture import Architecture

FALCON3_7B = Architecture("llama", 28, 3072, 23040, 12, 4, 256, 163840, 1e-6, False, None, 32768, {})


@pytest.fixture
def numerics(monkeypatch):
    def choose(asked, capability=(9, 0), engine=True, model=FALCON3_7B, **parallel):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: capability >= (8, 0))
        monkeypatch.setattr(layout, "find_spec", lambda _: engine or None)
        chosen = layout.choose_numerics(asked, model, Parallel(**parallel), torch.device("cuda", 0))
        return chosen.precision, chosen.transformer_engine

    return choose


def test_auto_takes_the_best_that_can_run(numerics):
    assert numerics("auto") == ("fp8", True)
    assert numerics("auto", capability=(8, 0)) == ("bf16", True)
    assert numerics("auto", engine=False) == ("bf16", False)
    assert numerics("auto", capability=(7, 0)) == ("fp32", False)


@pytest.mark.parametrize(
    "case, message",
    [
        ({"capability": (8, 0)}, "this card has no FP8"),
        ({"engine": False}, "Transformer Engine is not installed"),
        ({"model": replace(FALCON3_7B, ffn=23048)}, "multiples of 16"),
        ({"model": replace(FALCON3_7B, window=4096), "context": 2}, "sliding window"),
    ],
)
def test_what_cannot_run_is_refused(numerics, case, message):
    with pytest.raises(UserError, match=message):
        numerics("fp8", **case)


@pytest.mark.parametrize(
    "parallel, message", [({"tensor": 8}, r"use one of \[1, 2, 4\]"), ({"pipeline": 8}, "the model's 28 layers")]
)
def test_a_layout_that_does_not_divide_the_model_is_refused(parallel, message):
    with pytest.raises(UserError, match=message):
        layout.check_layout(Parallel(**parallel), FALCON3_7B, ranks=256)
