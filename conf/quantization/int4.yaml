# 4-bit integers, with a scale and a zero point for each block.
dtype: int4
