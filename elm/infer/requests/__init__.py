"""The life of a request, from its prompt to its output."""
