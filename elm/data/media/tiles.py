"""Moved to `elm.data.media.images`."""

from elm.data.media.images import *  # noqa: F403
