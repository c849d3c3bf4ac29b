"""Moved to `elm.config.validation`."""

from elm.config.validation import *  # noqa: F403
