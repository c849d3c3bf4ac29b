"""Writing a config as YAML that loads back to an equal config, with a reference in place of each secret."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, SecretStr

from elm.config.document import Key, map_leaves
from elm.config.interpolation import escape, reference_to
from elm.config.values import untyped
from elm.errors import ConfigError
from elm.files import write_text

_DUMP_WIDTH = 1_000_000


def dump_config(config: BaseModel) -> str:
    tree = map_leaves(_without_secret, as_tree(config, complete=True))
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_DUMP_WIDTH)


def save_config(config: BaseModel, path: Path, *, as_json: bool, replace: bool) -> None:
    text = dump_config(config)
    text = json.dumps(yaml.safe_load(text), indent=2) + "\n" if as_json else text
    try:
        if path.exists() and not replace and path.read_bytes() != text.encode():
            raise ConfigError(f"{path} already exists, with other content. Choose another name, or remove it.")
        write_text(path, text)
    except OSError as error:
        raise ConfigError(f"Could not write {path}: {error.strerror}.") from error


def inline(value: object) -> str:
    """Write one value as a single line of YAML."""
    tree = map_leaves(_literal, value)
    text = yaml.dump(tree, Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=_DUMP_WIDTH)
    return text.removesuffix("\n...\n").rstrip("\n")


def as_tree(config: BaseModel, *, complete: bool) -> dict[str, Any]:
    """Return dicts and lists that validate to `config`. Unless `complete`, they hold only the keys that were set."""
    return map_leaves(_literal, config.model_dump(by_alias=True, exclude_unset=not complete))


def _literal(_: Key, leaf: object) -> Any:
    return escape(leaf) if isinstance(leaf, str) else leaf


def _without_secret(_: Key, leaf: object) -> Any:
    return reference_to(leaf) if isinstance(leaf, SecretStr) else leaf


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.Node:
        misread = untyped(value) != value or value.lower() in ("none", "???") or value[:1].isdigit()
        style = '"' if not value.isprintable() else "'" if misread else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)

    def items(self, value: list[Any]) -> yaml.Node:
        flat = not any(isinstance(item, dict | list) for item in value)
        return self.represent_sequence("tag:yaml.org,2002:seq", value, flow_style=flat)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
