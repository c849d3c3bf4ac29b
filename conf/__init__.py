"""Hydra presets, shipped as the package `elm.conf`."""
