"""Read and write checkpoints: Hugging Face, PEFT, GGUF, EasyDeL and pre-quantized formats."""
