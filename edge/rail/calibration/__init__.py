"""Measurement of a trolley's probe offsets at a joint."""
