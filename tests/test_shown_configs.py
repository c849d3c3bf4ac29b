"""The recipes, and the whole configs that the manual shows."""

import re
from pathlib import Path

import pytest

import elm

ROOT = Path(__file__).parent.parent
RECIPES = [path for path in sorted(ROOT.glob("recipes/*.yaml")) if "merge_method:" not in path.read_text()]
SHOWN = {
    f"{page.stem}-{number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if re.search(r"^model:", block, re.MULTILINE)
}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_is_valid_and_finds_its_bundled_data(recipe):
    config = elm.load_config(recipe)
    assert config.data.train is not None or config.pipeline
    if "train: data/" in recipe.read_text():
        assert Path(config.data.train).is_file()


@pytest.mark.parametrize("name", SHOWN)
def test_a_config_in_the_manual_is_valid(name, tmp_path, monkeypatch):
    for variable in re.findall(r"oc\.env:(\w+)", SHOWN[name]):
        monkeypatch.setenv(variable, "set")
    (tmp_path / "shown.yaml").write_text(SHOWN[name])
    assert elm.load_config(tmp_path / "shown.yaml").model.name_or_path in SHOWN[name]
