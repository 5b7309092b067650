"""The wheel simulator."""
