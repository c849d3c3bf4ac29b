# Teach Whisper a voice and some names. `python recipes/make_speech.py` writes the data, with espeak-ng.
model:
  name_or_path: openai/whisper-tiny
data:
  train: runs/speech/train.jsonl  # Model-written sentences, synthesised
  eval: runs/speech/test.jsonl
trainer:
  lora: {rank: 16, alpha: 32}
  learning_rate: 1e-3
  max_length: 64
  total_batch_size: 4
  num_train_epochs: 1
  log_steps: 1
