"""Alignment of two runs on one line by their landmarks and flaws."""
