from pathlib import Path

from megatron_ara.config.load import load_recipe
from megatron_ara.corpus.reader import Corpus

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_copied_demo_finds_its_sample_and_writes_beside_the_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("examples")
    assert status == 0 and "megatron-ara run examples/demo.yaml" in out
    demo = load_recipe(Path("examples/demo.yaml"))
    assert demo.out == tmp_path / "runs" / "demo"
    assert Corpus(demo.sources["english"].path).files() == [tmp_path / "examples/sample/en.txt"]
    for file in [*EXAMPLES.glob("*.*"), *EXAMPLES.glob("sample/*")]:
        assert (tmp_path / "examples" / file.relative_to(EXAMPLES)).read_bytes() == file.read_bytes()


def test_nothing_is_overwritten(cli, tmp_path):
    (tmp_path / "demo.yaml").write_text("mine")
    status, _, err = cli("examples", tmp_path)
    assert status == 2 and "already exists" in err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_working_folder_is_not_replaced(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("examples", ".")
    assert status == 2 and "is the working folder" in err and Path.cwd() == tmp_path
