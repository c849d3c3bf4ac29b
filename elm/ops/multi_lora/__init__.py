"""Low-rank products in which each token has its own adapter."""
