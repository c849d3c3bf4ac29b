# Data parallel: a whole copy of the model on each device.
axis_names: [dp, fsdp, ep, tp, sp]
axis_dims: [-1, 1, 1, 1, 1]
