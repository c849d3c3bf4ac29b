"""Preflight: what a config would do and take, found through the builders with no weights read."""
