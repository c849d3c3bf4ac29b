# 4-bit floats in blocks of 32, each with a power of two for a scale.
dtype: mxfp4
block_size: 32
