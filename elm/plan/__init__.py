"""Preflight: what a config would do and take, found from its resolved plan with no weights read."""
