"""Assembly of A-scans into the B-scans of one revolution."""
