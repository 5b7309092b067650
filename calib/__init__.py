"""B-scans with ground truth: simulators and label readers."""
