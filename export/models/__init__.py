"""Detector architectures and their checkpoints."""
