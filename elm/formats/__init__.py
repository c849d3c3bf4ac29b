"""Checkpoints in and out: Hugging Face, PEFT, GGUF, EasyDeL, and weights that are packed already."""
