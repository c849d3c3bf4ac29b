"""Whole models, and the families that describe them."""
