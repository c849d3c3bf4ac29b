"""Scoring a model: perplexity, and the tasks of lm-evaluation-harness."""

Metrics = dict[str, float]
Results = dict[str, Metrics]
"""Each task's metrics. The first of them is the one that sweeps rank by."""
