"""Resolving OmegaConf's `${...}` one value at a time, so that each error has a line and expansion has a limit."""

import os
import re
from typing import Any

from pydantic import SecretStr

from elm.config.document import Document, Key, Plain, map_leaves, merged, walk
from elm.config.shapes import Shape

API_KEY_VARIABLE = "ELM_API_KEY"
_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*(?P<variable>\w+)\s*(?P<default>,[^{}]*)?\}")

MAX_INTERPOLATIONS = 200
MAX_CHARACTERS = 100_000
_PENDING = "__pending__"


class EnvironmentSecret(SecretStr):
    """A secret from an environment variable. An unset one is empty, which fails only commands that need it."""

    def __init__(self, variable: str) -> None:
        super().__init__(os.environ.get(variable, ""))
        self.variable = variable


def from_environment(text: str) -> EnvironmentSecret | None:
    """Return the secret of `${oc.env:NAME}`, or None for other text or a reference that uses its default."""
    found = _REFERENCE.fullmatch(text)
    if found is None or (found["default"] and found["variable"] not in os.environ):
        return None
    return EnvironmentSecret(found["variable"])


def reference_to(secret: SecretStr) -> str:
    """A literal key is saved as a reference too, so that the saved config still demands a key."""
    return f"${{oc.env:{secret.variable if isinstance(secret, EnvironmentSecret) else API_KEY_VARIABLE}}}"


def escape(text: str) -> str:
    """Escape `text` so that interpolation leaves it unchanged."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def interpolate(document: Document, shape: Shape) -> set[Key]:
    """Resolve in place, and return the keys that failed. A reference may name a default of the schema."""
    pending = {key: text for key, text in walk(document.tree) if isinstance(text, str) and "${" in text}
    secrets = {key: from_environment(text) for key, text in pending.items() if shape.at(key).allows(SecretStr)}
    if secrets := {key: secret for key, secret in secrets.items() if secret is not None}:
        document.tree = map_leaves(secrets.get, document.tree)
        pending = {key: text for key, text in pending.items() if key not in secrets}
    if not pending:
        return set()
    # Each use counts, since one value is measured only after all of its own have expanded.
    if sum(text.count("${") for text in pending.values()) > MAX_INTERPOLATIONS:
        document.add_error((), f"has more than the limit of {MAX_INTERPOLATIONS} uses of `${{...}}`.")
        document.raise_errors()
    resolver = _Resolver(document, shape, pending)
    while any([resolver.attempt(key) for key in list(pending)]):  # noqa: C419 (each round tries them all)
        pass
    if not resolver.failed:
        for key in pending:
            document.add_error(key, "refers to itself, directly or through other keys.")
    document.tree = map_leaves(resolver.values.get, document.tree)
    return resolver.failed | set(pending)


def _inert(_: Key, leaf: object) -> object:
    return escape(str(leaf)) if not isinstance(leaf, bool | int | float | None) else leaf


class _Resolver:
    def __init__(self, document: Document, shape: Shape, pending: dict[Key, str]) -> None:
        from omegaconf import OmegaConf

        self.document, self.shape, self.pending = document, shape, pending
        self.values: dict[Key, Any] = {}
        self.failed: set[Key] = set()
        self.characters = 0
        # Values not yet resolved point at a missing key, so no attempt can recurse through them.
        tree = map_leaves(lambda key, leaf: f"${{{_PENDING}}}" if key in pending else _inert(key, leaf), document.tree)
        self.root = OmegaConf.create(merged(map_leaves(_inert, shape.defaults(document.tree)), tree))

    def attempt(self, key: Key) -> bool:
        """Try to resolve one value. Return False if it must wait for another."""
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        parent: Any = self.root
        for part in key[:-1]:
            parent = parent[int(part) if OmegaConf.is_list(parent) else part]
        name = int(key[-1]) if OmegaConf.is_list(parent) else key[-1]
        try:
            parent[name] = str(self.pending[key])
            value = parent[name]
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, RecursionError) as error:
            parent[name] = f"${{{_PENDING}}}"
            if _PENDING in str(error):
                return False
            cause = "" if self.shape.at(key).holds_secret else f": {_cause(error)}"
            self.document.add_error(
                key, f"has a `${{...}}` that cannot be resolved{cause}. Write `\\${{` for plain text."
            )
            self.failed.add(key)
        else:
            self.characters += len(repr(value))
            if self.characters > MAX_CHARACTERS:
                self.document.add_error(key, f"expands past the limit of {MAX_CHARACTERS:,} characters.")
                self.document.raise_errors()
            parent[name] = map_leaves(_inert, value)
            self.values[key] = map_leaves(lambda _, leaf: Plain(leaf) if isinstance(leaf, str) else leaf, value)
        del self.pending[key]
        return True


def _cause(error: Exception) -> str:
    return str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('".')
