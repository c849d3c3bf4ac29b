"""What the manual points at exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_names_code_that_exists():
    named = re.findall(r"`(\w+/[a-z_/]+\.py)`(?: `([\w.]+)`)?", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 20
    for path, name in named:
        source = (ROOT / (path if path.startswith(("elm/", "tests/")) else f"elm/{path}")).read_text()
        assert all(re.search(rf"(class|def) {part}\b", source) for part in name.split(".") if part), (path, name)
