"""Tracking of defects from run to run."""
