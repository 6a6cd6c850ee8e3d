"""Change a network: calibrate, score, allocate, refit."""
