"""The manual's page of families. `python -m elm.models.reference` prints it."""

import inspect
from collections.abc import Iterable

from elm.models.family import Family, families, wrappers


def markdown_families() -> str:
    built_in = [family for _, family in sorted(families().items()) if family.architecture.__module__.startswith("elm.")]
    lines = [
        "# Families\n",
        "`python -m elm.models.reference` writes this page from the registry. See also [models.md](models.md).\n",
        f"## {len(built_in)} families\n",
        "| `model_type` | Models | Tasks |",
        "|---|---|---|",
        *(f"| `{family.model_type}` | {_summary(family)} | {_listed(family.classes)} |" for family in built_in),
        f"\n## {len(wrappers())} multimodal wrappers\n",
        "| `model_type` | `text_config` | Towers | Tasks whose export keeps the wrapper |",
        "|---|---|---|---|",
    ]
    for name, wrapper in sorted(wrappers().items()):
        inside = (family.model_type for family in built_in if wrapper in family.wrappers)
        tasks = [*wrapper.classes, *(["image-text-to-text"] if wrapper.vision else [])]
        lines.append(f"| `{name}` | {_listed(inside)} | {_listed(wrapper.towers)} | {_listed(tasks)} |")
    return "\n".join(lines)


def _summary(family: Family) -> str:
    """The first line of the docstring of its `architecture`."""
    return str(inspect.getdoc(family.architecture)).partition("\n")[0].removesuffix(".")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    print(markdown_families())
