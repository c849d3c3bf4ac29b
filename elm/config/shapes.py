"""What a schema allows at a key, read from its annotations."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from elm.config.document import Key
from elm.config.schema.base import PathRole

_BOUNDS = {"gt": "above {}", "ge": "of at least {}", "lt": "below {}", "le": "of at most {}"}
_NOUNS = {int: "a whole number", float: "a number", Any: "anything", dict: "a mapping"}


@dataclass(frozen=True)
class Form:
    """One member of a union: `kind` is a class, `Literal` or `Any`, and `marks` is what `Annotated` added."""

    kind: Any
    args: tuple[Any, ...]
    marks: tuple[Any, ...]

    @property
    def fields(self) -> dict[str, FieldInfo]:
        if isinstance(self.kind, type) and issubclass(self.kind, BaseModel):
            return {info.alias or name: info for name, info in self.kind.model_fields.items()}
        return {}

    def names(self) -> list[str]:
        """Return the words for this form in an error message."""
        if self.kind is Literal:
            return list(map(str, self.args))
        if PathRole.INPUT in self.marks:
            return ["a path", "a name"]
        return ["true", "false"] if self.kind is bool else [self._noun()]

    def _noun(self) -> str:
        if PathRole.OUTPUT in self.marks:
            return "a path"
        if self.fields:
            return f"a mapping ({', '.join(list(self.fields)[:3])}{', ...' * (len(self.fields) > 3)})"
        if self.kind in (tuple, list):
            return "a list"
        if self.kind is NoneType:
            return "null"
        bounds = [
            words.format(getattr(mark, name))
            for mark in self.marks
            for name, words in _BOUNDS.items()
            if getattr(mark, name, None) is not None
        ]
        return f"{_NOUNS.get(self.kind, 'text')} {' and '.join(bounds)}".strip()


@dataclass(frozen=True)
class Shape:
    """The forms that a value may take. A key that the schema does not know has none."""

    forms: tuple[Form, ...]

    @classmethod
    def of(cls, *annotations: object) -> "Shape":
        return cls(tuple(form for annotation in annotations for form in _forms(annotation, ())))

    def at(self, key: Key) -> "Shape":
        if not key:
            return self
        inner = []
        for form in self.forms:
            if key[0] in form.fields:
                inner.append(form.fields[key[0]].rebuild_annotation())
            elif form.kind in (dict, Any):
                inner.append(form.args[1] if form.args else Any)
            elif form.kind in (tuple, list) and key[0].isdecimal():
                inner += [item for item in form.args if item is not Ellipsis]
        return Shape.of(*inner).at(key[1:])

    def allows(self, *kinds: object) -> bool:
        return any(form.kind in kinds for form in self.forms)

    def marked(self, mark: object) -> bool:
        return any(mark in form.marks for form in self.forms)

    @property
    def fields(self) -> dict[str, FieldInfo]:
        return {name: info for form in self.forms for name, info in form.fields.items()}

    @property
    def words(self) -> list[str]:
        return [word for form in self.forms if form.kind is Literal for word in form.args if isinstance(word, str)]

    @property
    def holds_secret(self) -> bool:
        return self.allows(SecretStr) or any(shape.allows(SecretStr) for _, shape in self.settings())

    def settings(self, key: Key = (), around: tuple[Any, ...] = ()) -> Iterator[tuple[Key, "Shape"]]:
        """Yield every key of this shape's sections, recursively."""
        kinds = tuple(form.kind for form in self.forms if form.fields)
        if not set(kinds) & set(around):
            for name in self.fields:
                yield (*key, name), self.at((name,))
                yield from self.at((name,)).settings((*key, name), around + kinds)

    def defaults(self, given: object) -> Any:
        """Return the default of every key, in the sections that are enabled."""
        values = {}
        for name, info in self.fields.items():
            inner = given.get(name) if isinstance(given, dict) else None
            if isinstance(inner, dict) or isinstance(info.default, BaseModel):
                values[name] = self.at((name,)).defaults(inner)
            elif not info.is_required():
                values[name] = info.get_default(call_default_factory=True)
        return values

    def describe(self) -> str:
        names = dict.fromkeys(name for form in self.forms for name in form.names())
        return _alternatives(sorted(names, key=lambda name: name == "null"))


def _alternatives(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _forms(annotation: object, marks: tuple[Any, ...]) -> Iterator[Form]:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        added = [inner for mark in args[1:] for inner in (mark.metadata if isinstance(mark, FieldInfo) else [mark])]
        yield from _forms(args[0], (*marks, *added))
    elif origin in (Union, UnionType):
        for member in args:
            yield from _forms(member, marks)
    else:
        yield Form(origin or annotation, args, marks)
