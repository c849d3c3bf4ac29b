# Arithmetic in fp16, with loss scaling in training.
dtype: fp16
