"""The checks of `flawd doctor`, and the support archive."""
