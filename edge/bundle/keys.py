"""Ed25519 signing keys, and the device's trust store."""

from __future__ import annotations

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from edge.core.atomic_files import write_atomically
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError


def encode_public_key(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw)


def compute_fingerprint(key: bytes) -> str:
    return compute_short_digest(key)


def generate_key_pair(stem: Path) -> tuple[Path, Path]:
    """Write STEM.key, which only its owner can read, and STEM.pub."""
    private_path, public_path = (stem.with_name(stem.name + suffix) for suffix in (".key", ".pub"))
    for path in (private_path, public_path):
        if path.exists():
            raise InputError(f"{path}: file exists, and a key is never overwritten")
    key = Ed25519PrivateKey.generate()
    private_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(private_path, private_pem, 0o600)
    public_pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    write_atomically(public_path, public_pem)
    return private_path, public_path


def load_private_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path}: not a private Ed25519 key, as `flawd keygen` writes to NAME.key")
    return key


def load_public_key(path: Path) -> bytes:
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path}: not a public Ed25519 key, as `flawd keygen` writes to NAME.pub")
    return encode_public_key(key)


class TrustStore:
    """A directory of trusted public keys, each named by its fingerprint."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list_fingerprints(self) -> list[str]:
        return sorted(path.stem for path in self._directory.glob("*.pub"))

    def __contains__(self, key: bytes) -> bool:
        path = self._directory / f"{compute_fingerprint(key)}.pub"
        return path.exists() and load_public_key(path) == key

    def add_key(self, path: Path) -> str:
        fingerprint = compute_fingerprint(load_public_key(path))
        write_atomically(self._directory / f"{fingerprint}.pub", path.read_bytes())
        return fingerprint

    def revoke_key(self, fingerprint: str) -> None:
        if fingerprint not in self.list_fingerprints():
            raise InputError(f"{fingerprint}: no trusted key has this fingerprint")
        (self._directory / f"{fingerprint}.pub").unlink()
