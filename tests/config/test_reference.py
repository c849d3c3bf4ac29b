from pathlib import Path

from elm.config.schema_docs import markdown_reference


def test_the_reference_page_is_current():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
    assert page == markdown_reference() + "\n", "Run: elm schema --markdown > docs/reference.md"
