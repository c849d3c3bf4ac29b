"""Weights in and out: Hugging Face folders, PEFT adapters, and Orbax checkpoints of a run."""
