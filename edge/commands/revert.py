"""The `revert` command."""


def revert() -> None:
    """Restore the previously installed version. For the previous bundle, use `flawd rollback`."""
    from edge.app.installation import revert_installation

    revert_installation()
