"""The typed schema, one file for each section."""
