import re
from pathlib import Path

import pytest

from phaseguard.cli import app
from phaseguard.methods import RECIPES
from phaseguard.methods.catalogue import PARTS
from phaseguard.training.config import TrainConfig

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "example"}
    for language, block in re.findall(r"```(python|toml)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
        else:
            Path("example.toml").write_text(block)
            app(
                ["sweep" if "[grid]" in block else "train", "--config", "example.toml"],
                standalone_mode=False,
            )
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize(
    ("page", "names"),
    [("methods", RECIPES), ("extending", PARTS), ("training", TrainConfig.__annotations__)],
)
def test_everything_that_has_a_name_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []
