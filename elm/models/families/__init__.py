"""One file for each family. Each defines `FAMILY`."""
