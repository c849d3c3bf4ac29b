# 8-bit floats (E4M3).
dtype: fp8
