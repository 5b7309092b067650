"""`flawd reanalyse`: analyses an archive of recordings again with another bundle."""
