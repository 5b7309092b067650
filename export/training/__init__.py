"""Train a checkpoint from labelled images."""
