"""Conversion of echoes to B-scan windows in rail coordinates."""
