import datasets
import pytest

from megatron_ara.evaluation.harness import Harness
from tests.evaluation.models import build_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def lm_eval_index():
    return Harness().index


@pytest.fixture
def harness(lm_eval_index, monkeypatch):
    """lm-eval's index of tasks is read once for all tests."""
    monkeypatch.setattr(Harness, "index", lm_eval_index)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
