"""Batches, the models, the optimizer, the hardware and ranks."""
