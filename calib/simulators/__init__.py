"""Rail and wheel simulators with known flaws."""
