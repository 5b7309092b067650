"""Signs bundle files, and loads the keys that a device trusts."""

from pathlib import Path

from edge.bundle import archive
from edge.bundle.keys import TrustStore, load_private_key
from edge.core.atomic_files import write_atomically


def sign_bundle_file(bundle_path: Path, private_key_path: Path) -> str:
    """Sign the file in place, and return the bundle's id."""
    content = archive.read_bundle_bytes(bundle_path)
    bundle_id = archive.unpack_bundle(content, bundle_path).id
    write_atomically(bundle_path, archive.sign_bundle(content, load_private_key(private_key_path)))
    return bundle_id


def load_trust_store(config_path: Path) -> TrustStore:
    from edge.app.config import load_config

    return TrustStore(load_config(config_path).keys)
