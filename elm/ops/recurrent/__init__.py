"""Token mixing with a state of fixed size, over packed rows and over the engine's slots."""
