"""Pure array functions. Each kernel stands beside its plain XLA reference."""
