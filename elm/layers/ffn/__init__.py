"""The feed-forward parts of a block."""
