"""The defect register and line coverage: views that are derived from the journal alone."""
