"""Moved to `elm.data.encoders`."""

from elm.data.encoders import *  # noqa: F403
