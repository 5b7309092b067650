"""B-scan windows to candidates, decisions and events."""
