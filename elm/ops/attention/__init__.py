"""Attention over whole rows (`sequences.py`) and over pages (`paged.py`). `backends.py` lists every form of it."""
