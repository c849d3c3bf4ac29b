from pathlib import Path

from elm.models.reference import markdown_families


def test_the_page_of_families_is_current():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text(encoding="utf-8")
    assert page == markdown_families() + "\n", "Run: python -m elm.models.reference > docs/families.md"
