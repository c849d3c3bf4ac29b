"""Pipelines: the stages of one file, checked, cached and run in order."""
