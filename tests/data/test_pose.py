import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.data.pose import skip_positions
from tests.engine.support import random_row, reference
from tests.tiny import build_model, train, write_corpus, write_recipe


@given(st.lists(st.integers(1, 32), min_size=1, max_size=4), st.integers(32, 300), st.integers(0, 2**32))
def test_positions_are_two_runs_within_the_target(lengths, target, seed):
    for piece in skip_positions(random_row(lengths), 32, target, seed).pieces:
        jumps = np.flatnonzero(np.diff(piece.positions) != 1)
        assert piece.positions[0] == 0 and piece.positions[-1] < target
        assert all(np.diff(piece.positions) >= 1)
        assert len(jumps) <= 1 and all(jumps < len(piece.positions) // 2)


def test_after_pose_a_model_does_better_on_text_longer_than_it_was_trained_on(tmp_path):
    """Each document draws on two letters of eight, which a model can tell from anything earlier in it."""
    draw = np.random.default_rng(0)

    def text(length):
        return ",".join(draw.choice(draw.choice(list("bcdfghjk"), 2, replace=False), length))

    base = build_model(tmp_path / "base", num_hidden_layers=2, max_position_embeddings=24)
    source = write_corpus(tmp_path / "short.jsonl", [text(11) for _ in range(3000)])
    stage = {"tokens": 60 * 384, "batch_tokens": 384, "seq_len": 24}
    pretrain = {"optimizer": {"lr": 1e-2}, "stages": [stage, stage | {"name": "long", "decay": True}]}
    recipe = write_recipe(tmp_path, base, sources={"short": {"path": str(source)}}, pretrain=pretrain)
    ids = torch.tensor([Vocabulary(base).tokenizer.encode(text(256)).ids for _ in range(16)])

    def late_loss(out, *changes):
        train(recipe, tmp_path / out, "parallel.micro_batch=16", "random_weights=true", *changes, only=None)
        logits = reference(tmp_path / out / "hf")(ids).logits[:, 199:-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 200:].flatten()).item()

    seeds = (1234, 1, 2)  # how badly a model does past its length is largely luck, so one pair of runs says little
    plain = sum(late_loss(f"plain-{seed}", f"seed={seed}") for seed in seeds)
    pose = sum(late_loss(f"pose-{seed}", f"seed={seed}", "pretrain.stages.long.pose=512") for seed in seeds)
    assert pose < 0.9 * plain
