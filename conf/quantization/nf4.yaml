# 4-bit NormalFloat weights. With trainer=lora this is QLoRA.
dtype: nf4
