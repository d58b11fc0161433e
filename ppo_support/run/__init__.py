"""A run: its arguments, its folder, checkpoints, signals, and what people watch."""
