"""Rendering a page. Every value is escaped."""

from pathlib import Path

import jinja2

from elm.files import write_text
from elm.report.charts import GEOMETRY, number
from elm.report.samples import as_text


def setting(text: str) -> str:
    """Shorten a swept value, since a search proposes floats with sixteen digits."""
    try:
        return number(float(text)) if len(text) > 10 and "." in text else text
    except ValueError:
        return text


def write_page(path: Path, template: str, **values: object) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"setting": setting, "text": as_text, "figure": _figure}
    page = environment.get_template(template).render(geometry=GEOMETRY, **values)
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    write_text(path, page.encode(errors="replace").decode())
    return path


def _figure(value: object, signed: bool = False) -> str:
    if value is None:
        return "no score"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_text(value)
    return "+" * (signed and value > 0) + (f"{value:,}" if isinstance(value, int) else number(value))
