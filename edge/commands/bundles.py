"""Commands that manage signing keys and a device's bundles."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from edge.app.default_paths import DEFAULT_CONFIG
from edge.app.table_output import print_table
from edge.commands.options import ConfigOption, JsonOption

keys = Typer(
    help="List, add or revoke the keys that this device trusts.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def keygen(
    name: Annotated[Path, Argument(help="Writes NAME.key and NAME.pub.")] = Path("flawd"),
) -> None:
    """Generate an Ed25519 key pair for signing bundles."""
    from edge.bundle.keys import compute_fingerprint, generate_key_pair, load_public_key

    private_key_path, public_key_path = generate_key_pair(name)
    print(
        f"wrote {private_key_path}, which stays in the workshop, and {public_key_path}, "
        f"key {compute_fingerprint(load_public_key(public_key_path))}"
    )


def sign(
    bundle: Path, key: Annotated[Path, Option(help="A private key from `flawd keygen`.")]
) -> None:
    """Sign a bundle in place."""
    from edge.app.signing import sign_bundle_file

    print(f"signed {sign_bundle_file(bundle, key)}")


@keys.command("list")
def list_keys(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Print the fingerprints of the trusted keys."""
    from edge.app.signing import load_trust_store

    print("\n".join(load_trust_store(config).list_fingerprints()) or "no key is trusted")


@keys.command()
def add(public_key: Path, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Trust a public key."""
    from edge.app.signing import load_trust_store

    print(f"key {load_trust_store(config).add_key(public_key)} is trusted")


@keys.command()
def revoke(fingerprint: str, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Stop trusting a key."""
    from edge.app.signing import load_trust_store

    load_trust_store(config).revoke_key(fingerprint)
    print(
        f"key {fingerprint} is revoked; a running bundle that it signed stops at the next "
        "rollback or restart"
    )


def flash(bundle: Path, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Test a signed bundle on this device, and activate it."""
    from edge.app.bundle_switch import switch_bundle

    print_table(switch_bundle(config, bundle), as_json)


def rollback(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Reactivate the previous bundle."""
    from edge.app.bundle_switch import switch_bundle

    print_table(switch_bundle(config, None), as_json)
