"""The chat template that a merge file asks for."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from elm.errors import ConfigError
from elm.hub import Repository

TEMPLATE_FILE = "chat_template.jinja"
_NAMED = ("alpaca", "chatml", "exaone", "llama3", "mistral")
_TEMPLATES = Path(__file__).parent.parent / "data" / "templates"


def choose_template(wanted: str | None, repositories: Iterable[Repository]) -> str | None:
    """None leaves the tokenizer's own. Among equally common templates, `auto` takes the first model's."""
    if wanted is None:
        return None
    if wanted.lower() == "auto":
        counts = Counter(filter(None, map(_template_of, repositories)))
        return counts.most_common(1)[0][0] if counts else None
    if wanted.lower() in _NAMED:
        return (_TEMPLATES / f"{wanted.lower()}.jinja").read_text(encoding="utf-8")
    if "{" not in wanted:
        raise ConfigError(f"takes auto, {', '.join(_NAMED)} or Jinja text, not `{wanted[:60]}`.", "chat_template")
    import jinja2

    try:
        # `generation` is a tag of transformers' own, which marks replies.
        plain = wanted.replace("endgeneration", "endblock").replace(" generation ", " block generation ")
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"is not valid Jinja, in its line {error.lineno}: {error}", "chat_template") from error
    return wanted


def _template_of(repository: Repository) -> str | None:
    if TEMPLATE_FILE in repository.files:
        return repository.path(TEMPLATE_FILE).read_text(encoding="utf-8", errors="replace").strip()
    template = repository.read_optional_json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = next((one["template"] for one in template if one["name"] == "default"), None)
    return template and template.strip()
