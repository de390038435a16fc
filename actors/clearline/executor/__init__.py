"""Executors: one cell per device, which loads models and runs batches."""
