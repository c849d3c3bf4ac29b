"""Secrets in a config. A saved config names the environment variable that holds one, and never its value."""

import os
import re

from pydantic import SecretStr

API_KEY_VARIABLE = "ELM_API_KEY"
_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*(?P<variable>\w+)\s*(?P<default>,[^{}]*)?\}")


class EnvironmentSecret(SecretStr):
    """It is empty if the variable is not set. That is an error only for a command that needs the secret."""

    def __init__(self, variable: str) -> None:
        super().__init__(os.environ.get(variable, ""))
        self.variable = variable


def from_environment(text: str) -> EnvironmentSecret | None:
    """The secret of `${oc.env:NAME}`. None for any other text, and where the reference falls back to its default."""
    found = _REFERENCE.fullmatch(text)
    if found is None or (found["default"] and found["variable"] not in os.environ):
        return None
    return EnvironmentSecret(found["variable"])


def reference_to(secret: SecretStr) -> str:
    """A literal key is saved as a reference too, so that the saved config still demands a key."""
    return f"${{oc.env:{secret.variable if isinstance(secret, EnvironmentSecret) else API_KEY_VARIABLE}}}"
