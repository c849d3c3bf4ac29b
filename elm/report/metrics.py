"""Moved to `elm.report`."""

from elm.report import *  # noqa: F403
