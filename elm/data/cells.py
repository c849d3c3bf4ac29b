"""Moved to `elm.data.rows`."""

from elm.data.rows import *  # noqa: F403
