"""The bundle file format: a zip archive, the public key, a signature over both, and a tag."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from pydantic import ValidationError

from edge.bundle.manifest import SUPPORTED_FORMATS, Manifest
from edge.core.array_types import Pixels
from edge.core.errors import InputError, convert_validation_error
from edge.core.image_codec import decode_image
from edge.core.model_spec import Task

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from edge.bundle.keys import TrustStore

BUILT_IN = Path(__file__).parent / "builtin"
SIGNATURE_TAG = b"FLAWDSIG"
TRAILER_BYTES = 32 + 64 + len(SIGNATURE_TAG)
MAX_BYTES = 1 << 30
MAX_MEMBERS = 512
MAX_COMPRESSION_RATIO = 20  # weights are nearly incompressible
_MEMBER_NAME_PATTERN = re.compile(
    r"manifest\.json|[a-z0-9-]+\.onnx|golden/\d+\.png|plans/[\w.-]+\.plan"
)


@dataclass(frozen=True)
class Bundle:
    id: str
    manifest: Manifest
    archive: zipfile.ZipFile
    is_trusted: bool  # built in, or signed by a trusted key
    signing_key: str | None = None  # the key's fingerprint

    def read(self, member: str) -> bytes:
        try:
            return self.archive.read(member)
        except (KeyError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise InputError(f"bundle {self.id}: {member} is missing or damaged") from error

    def read_golden_frames(self) -> list[Pixels]:
        planes = self.manifest.spec.planes
        names = [f"golden/{index}.png" for index in range(len(self.manifest.golden))]
        return [
            decode_image(self.read(name), f"bundle {self.id}: {name}", planes) for name in names
        ]

    def read_prebuilt_plans(self) -> dict[str, bytes]:
        """Return the plans by name. A plan is executable code, so an untrusted bundle has none."""
        names = [name for name in self.archive.namelist() if name.startswith("plans/")]
        return {name.removeprefix("plans/"): self.read(name) for name in names if self.is_trusted}


def pack_bundle(manifest: Manifest, members: Mapping[str, bytes]) -> bytes:
    """Return a reproducible zip archive: the same inputs give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        manifest_json = manifest.model_dump_json(by_alias=True).encode()
        for name, content in {"manifest.json": manifest_json, **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _strip_trailer(content: bytes) -> bytes:
    return content[:-TRAILER_BYTES] if content.endswith(SIGNATURE_TAG) else content


def sign_bundle(content: bytes, key: Ed25519PrivateKey) -> bytes:
    from edge.bundle.keys import encode_public_key

    signed_content = _strip_trailer(content) + encode_public_key(key.public_key())
    return signed_content + key.sign(signed_content) + SIGNATURE_TAG


def _verify_signature(content: bytes, source: object, trust_store: TrustStore | None) -> str:
    """Verify the signature, and return the fingerprint of the signing key."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    from edge.bundle.keys import compute_fingerprint

    if not content.endswith(SIGNATURE_TAG) or len(content) <= TRAILER_BYTES:
        raise InputError(f"{source}: no signature trailer; the file is unsigned or truncated")
    signed_content, signature = (
        content[: -64 - len(SIGNATURE_TAG)],
        content[-64 - len(SIGNATURE_TAG) : -len(SIGNATURE_TAG)],
    )
    try:
        Ed25519PublicKey.from_public_bytes(signed_content[-32:]).verify(signature, signed_content)
    except InvalidSignature:
        raise InputError(f"{source}: invalid signature; the file changed after signing") from None
    if trust_store is not None and signed_content[-32:] not in trust_store:
        raise InputError(
            f"{source}: signed by key {compute_fingerprint(signed_content[-32:])}, "
            "which this device does not trust"
        )
    return compute_fingerprint(signed_content[-32:])


def _parse_archive(content: bytes, source: object, is_trusted: bool) -> Bundle:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        members = archive.infolist()
        for member in members:
            if not _MEMBER_NAME_PATTERN.fullmatch(member.filename):
                raise InputError(f"{source}: unexpected archive member {member.filename[:80]!r}")
        max_unpacked_bytes = min(2 * MAX_BYTES, MAX_COMPRESSION_RATIO * len(content) + (16 << 20))
        if (
            len(members) > MAX_MEMBERS
            or sum(member.file_size for member in members) > max_unpacked_bytes
        ):
            raise InputError(
                f"{source}: archive exceeds the limit of {MAX_MEMBERS} members "
                f"or {max_unpacked_bytes} unpacked bytes"
            )
        manifest_data = json.loads(archive.read("manifest.json"))
        if (version := manifest_data["format"]) not in SUPPORTED_FORMATS:
            raise InputError(
                f"{source}: bundle format {version!r} needs a newer flawd than this one"
            )
        manifest = Manifest.model_validate(manifest_data)
    except ValidationError as error:
        raise convert_validation_error(f"{source}: manifest.json", error) from error
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{source}: not a flawd bundle ({error})") from error
    return Bundle(
        f"{manifest.name}-{hashlib.sha256(content).hexdigest()[:10]}", manifest, archive, is_trusted
    )


def unpack_bundle(content: bytes, source: object, trust_store: TrustStore | None = None) -> Bundle:
    """Parse a bundle. With `trust_store`, verify its signature before parsing any zip data."""
    fingerprint = (
        _verify_signature(content, source, trust_store)
        if trust_store is not None or content.endswith(SIGNATURE_TAG)
        else None
    )
    return replace(
        _parse_archive(_strip_trailer(content), source, trust_store is not None),
        signing_key=fingerprint,
    )


def read_bundle_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: file exceeds the bundle size limit of 1 GiB")
    return path.read_bytes()


def open_bundle(path: Path, trust_store: TrustStore | None = None) -> Bundle:
    return unpack_bundle(read_bundle_bytes(path), path, trust_store)


def load_built_in_bundle(task: Task) -> Bundle:
    return _parse_archive(
        (BUILT_IN / f"{task}.bundle").read_bytes(), f"built-in {task} bundle", True
    )


def load_bundle(name: str | os.PathLike[str]) -> Bundle:
    """Open a bundle file without a trust store. "rail" and "wheel" name the built-in bundles."""
    task = next((task for task in get_args(Task) if task == name), None)
    return load_built_in_bundle(task) if task else open_bundle(Path(name))
