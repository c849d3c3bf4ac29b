"""Vision towers: for each, its spec from a wrapper's config, its tensors' names, and its images' format."""
