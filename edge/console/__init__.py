"""The web page, its API, metrics and reports."""
