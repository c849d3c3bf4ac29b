"""Generation: a paged, continuously batched engine. Scheduling is on the host; a step is one compiled call."""
