"""Detection rules that need no learning."""
