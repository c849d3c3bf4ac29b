"""Moved to `elm.config.compose`."""

from elm.config.compose import *  # noqa: F403
