"""Wheel inspection: B-scan assembly, flaw detection, verdicts and PLC jobs."""
