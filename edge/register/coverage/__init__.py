"""The coverage of a line by all its runs."""
