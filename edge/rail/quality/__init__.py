"""Signal checks, the reference check and coverage."""
