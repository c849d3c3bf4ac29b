# 8-bit weights.
dtype: int8
