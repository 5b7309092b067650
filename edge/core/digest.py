"""A short content digest. Stored files contain these digests, so the algorithm must not change."""

import hashlib


def compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
