import pytest

from megatron_ara.common.errors import UserError
from megatron_ara.config.load import load_recipe

RECIPE = """\
out: {out}
base_model: owner/model
sources:
  a: &arabic {{path: a.txt, language: ar}}
  b: &books {{path: b.txt, language: en, category: books}}
  c: {{<<: [*arabic, *books], path: c.txt}}
clean: {{}}
"""


def test_of_several_merged_mappings_the_first_wins(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(RECIPE.format(out="run"))
    merged = load_recipe(file).sources["c"]
    assert (merged.path, merged.language, merged.category) == ((str(tmp_path / "c.txt"),), "ar", "books")


@pytest.mark.parametrize("out", ["$SCRATCH/run", "${HOME}/run"])
def test_a_variable_is_not_taken_for_a_folder(out, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(RECIPE.format(out=out))
    with pytest.raises(UserError, match="line 1: out: a recipe expands no variables"):
        load_recipe(file)
