"""Configuration, wiring and file scanning: the layer that chooses rail or wheel."""
