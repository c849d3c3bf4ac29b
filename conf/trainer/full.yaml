# Train all weights.
lora: null
