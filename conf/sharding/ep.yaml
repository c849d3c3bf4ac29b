# Experts split over all devices.
axis_names: [dp, fsdp, ep, tp, sp]
axis_dims: [1, 1, -1, 1, 1]
