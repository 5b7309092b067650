"""The SQLite record of runs, alarms, coverage, deliveries and reviews."""
