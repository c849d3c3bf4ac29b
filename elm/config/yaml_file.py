"""Reading a YAML or JSON file with each key's line, and writing a config as YAML that loads back to an equal one."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, SecretStr

from elm.config.document import MAX_DEPTH, Document, Key, KeyLocation, Plain, dotted, map_leaves
from elm.config.interpolation import escape, reference_to
from elm.config.validation import untyped
from elm.errors import ConfigError
from elm.files import write_text

SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")

_DUMP_WIDTH = 1_000_000


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a config. Is it data?")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return read_text(text, path)


def read_text(text: str, path: Path) -> Document:
    return _Reader(text, path).read()


class _Reader(yaml.SafeLoader):
    """PyYAML composes the nodes. Values are made here, where lines and limits are at hand."""

    def __init__(self, text: str, path: Path) -> None:
        self.path, self.is_json = path, path.suffix.lower() == ".json"
        self.document = Document(origins={(): KeyLocation(str(path))}, folder=path.absolute().parent)
        self.depth = self.values = self.characters = 0
        # JSON may be indented with tabs, and holds none inside its strings.
        self.text = text.replace("\t", " ") if self.is_json else text
        try:
            super().__init__(self.text)
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(f"{path}:{line}: holds a control character. Remove it, or save as UTF-8.") from None

    def read(self) -> Document:
        try:
            root = self.get_single_node()
        except yaml.MarkedYAMLError as error:
            self._check_json()
            # PyYAML's own message quotes the line, which may hold a secret.
            raise self._syntax_error(error) from None
        self._check_json()
        self.values = 0  # They are counted again, with aliases expanded.
        tree = self._value(root, (), 0) if root else None
        if not isinstance(tree, dict | None):
            raise ConfigError(f"{self.path} must hold sections such as `model:`, not a list or bare text.")
        self.document.tree = tree or {}
        return self.document

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self._count(self.get_mark(), self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _check_json(self) -> None:
        if self.is_json:
            try:
                json.loads(self.text, parse_int=str)
            except json.JSONDecodeError as error:
                raise ConfigError(f"{self.path}:{error.lineno}: not valid JSON: {error.msg}.") from None

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        mark: Any = error.problem_mark
        lines = self.text.splitlines()
        if self.text[mark.index : mark.index + 1] == "\t":
            indented = [number for number, line in enumerate(lines) if "\t" in line[: len(line) - len(line.lstrip())]]
            for number in {mark.line, *indented}:
                self.document.errors.append((KeyLocation(str(self.path), number + 1), "has a tab. YAML needs spaces."))
            self.document.raise_errors()
        problem = str(error.problem)
        if "\N{NO-BREAK SPACE}" in "".join(lines[max(mark.line - 1, 0) : mark.line + 1]):
            problem = "this line or the one before holds a no-break space, as copied text may. Retype its spaces"
        elif self.text.lstrip().startswith("```"):
            problem = "remove the ``` lines around it"
        elif "alias" in f"{error.context} {problem}":
            problem = "a value begins with `*`. Put it in quotes, unless it is meant to name an `&anchor`"
        elif self.text[mark.index - 1 : mark.index + 1] == "${":
            problem = 'inside {...} or [...], a value with `${` needs quotes, as in {name_or_path: "${stage:sft}"}'
        elif "escape" in problem:
            problem = "a backslash stands inside double quotes. Use single quotes for paths and patterns"
        elif error.context_mark and error.context_mark.line != mark.line:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        else:
            problem += ". Check the indentation, colons and quotes"
        return ConfigError(f"{self._origin(mark)}: not valid YAML: {problem}.")

    def _origin(self, mark: yaml.Mark) -> KeyLocation:
        return KeyLocation(str(self.path), mark.line + 1)

    def _count(self, mark: yaml.Mark, depth: int, characters: int = 0) -> None:
        self.values += 1
        self.characters += characters
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self._origin(mark)}: nests deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise ConfigError(
                f"{self._origin(mark)}: expands past the limit of {MAX_VALUES:,} values and {MAX_BYTES:,} characters."
            )

    def _value(self, node: yaml.Node, key: Key, depth: int) -> object:
        self._count(node.start_mark, depth, len(node.value))
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            self.document.add_error(key, "begins with a `!tag`, which elm does not read. Remove it, or add quotes.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.document.origins[(*key, str(index))] = self._origin(item.start_mark)
            return [self._value(item, (*key, str(index)), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node)

    def _scalar(self, node: yaml.Node) -> str | None:
        written = self.text[node.start_mark.index : node.end_mark.index]
        if getattr(node, "style", None):
            return json.loads(written) if self.is_json else node.value
        if node.tag == _TAG + "null":
            return None
        return node.value if written.startswith("!!str") else Plain(node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        # Keys inherited through `<<` come first, so that the mapping's own keys take over their origins.
        for name_node, item in sorted(node.value, key=lambda pair: pair[0].tag != _TAG + "merge"):
            origin = self._origin(name_node.start_mark)
            if name_node.tag == _TAG + "merge":
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(shared := self._value(source, key, depth + 1), dict):
                        raise ConfigError(f"{origin}: `<<` takes a mapping, such as `<<: *name`.")
                    inherited = shared | inherited
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise ConfigError(f"{origin}: a key must be a word. Put a value that begins with `{{` in quotes.")
            name = str(self._scalar(name_node)) if self.is_json else name_node.value
            if name in lines:
                message = f"{dotted((*key, name))} is given twice, first on line {lines[name]}. Keep one."
                self.document.errors.append((origin, message))
                continue
            lines[name] = origin.line
            self.document.origins[(*key, name)] = origin
            values[name] = self._value(item, (*key, name), depth + 1)
        return inherited | values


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


def _literal(_: Key, leaf: object) -> object:
    return escape(leaf) if isinstance(leaf, str) else leaf


def _without_secret(_: Key, leaf: object) -> object:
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
