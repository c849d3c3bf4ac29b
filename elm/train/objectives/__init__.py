"""The objectives of language models. Every other task keeps its own in `elm/tasks`."""
