"""One file for each family. Each registers itself when imported."""
