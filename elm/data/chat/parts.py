"""Moved to `elm.data.chat.messages`."""

from elm.data.chat.messages import *  # noqa: F403
