"""Benchmarks of elm beside its peers."""
