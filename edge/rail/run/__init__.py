"""One rail run: its state, and the stages that its data passes through."""
