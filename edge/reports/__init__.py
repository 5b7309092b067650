"""Run and wheel reports, and annotated images."""
