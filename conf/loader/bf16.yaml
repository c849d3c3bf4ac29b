# Arithmetic in bf16.
dtype: bf16
