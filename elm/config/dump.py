"""Moved to `elm.config.yaml_file`."""

from elm.config.yaml_file import *  # noqa: F403
