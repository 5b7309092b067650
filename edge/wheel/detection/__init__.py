"""Flaw detection in B-scans: candidates, decisions and the verdict."""
