"""Hugging Face folders, written."""
