"""Model bundles: archive format, signing, self-test and installation slots."""
