"""Moved to `elm.data.sources.hub`."""

from elm.data.sources.hub import *  # noqa: F403
