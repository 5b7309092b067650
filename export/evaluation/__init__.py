"""Detection metrics, threshold selection and probability-of-detection curves."""
