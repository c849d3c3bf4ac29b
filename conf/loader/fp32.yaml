# Arithmetic and weights in fp32.
dtype: fp32
param_dtype: fp32
