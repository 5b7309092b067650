"""Recorded input: recordings, echo lists, .nde files and images."""
