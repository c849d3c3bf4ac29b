"""Write Hugging Face folders."""
