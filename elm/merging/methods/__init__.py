"""The merge methods, by mergekit's names."""

from elm.merging.methods import elementwise, geometric, spherical, task_vectors
from elm.merging.methods.base import Method

METHODS: dict[str, Method] = elementwise.METHODS | spherical.METHODS | task_vectors.METHODS | geometric.METHODS
