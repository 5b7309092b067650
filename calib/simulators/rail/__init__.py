"""The rail simulator."""
