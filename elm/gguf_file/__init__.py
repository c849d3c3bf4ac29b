"""A GGUF file, read as the Hugging Face folder that it stands for."""
