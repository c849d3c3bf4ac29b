# A classifier from a folder of images for each class. Draw the data first: python recipes/draw_gauges.py
model:
  name_or_path: google/vit-base-patch16-224
data:
  train: gauges/train
  eval: gauges/test
trainer:
  learning_rate: 2e-3
  total_batch_size: 8
  lora: {rank: 8, alpha: 16}
