"""The `inspect` command."""

from typing import Annotated

from typer import Argument

from edge.commands.options import JsonOption


def inspect_bundle(
    bundle: Annotated[str, Argument(help="A bundle file, or rail or wheel for a built-in one.")],
    other_bundle: Annotated[str | None, Argument(help="A bundle to compare with.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a bundle's content, or the differences between two bundles."""
    from edge.app.bundle_output import print_bundle, print_bundle_differences

    if other_bundle is None:
        print_bundle(bundle, as_json)
    else:
        print_bundle_differences(bundle, other_bundle, as_json)
