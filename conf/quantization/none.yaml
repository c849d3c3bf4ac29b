# Weights as they are.
dtype: none
