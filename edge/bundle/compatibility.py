"""The compatibility check between a bundle and an instrument profile."""

from edge.bundle.archive import Bundle
from edge.core.errors import InputError
from edge.core.model_spec import Rendering
from edge.link.profile import Profile


def check_compatibility(bundle: Bundle, profile: Profile, has_image_input: bool) -> None:
    """Raise InputError unless `bundle` supports the instrument and its probe data or images."""
    spec, allowed_instruments = bundle.manifest.spec, bundle.manifest.instruments
    if spec.task != profile.task:
        raise InputError(
            f"bundle {bundle.id} is for {spec.task}, "
            f"and {profile.name} is a {profile.task} instrument"
        )
    if allowed_instruments and profile.name not in allowed_instruments:
        raise InputError(
            f"bundle {bundle.id} is for {', '.join(allowed_instruments)}, not for {profile.name}"
        )
    expected_rendering: Rendering = "picture" if has_image_input else "rail-1"
    if spec.task == "rail" and spec.rendering != expected_rendering:
        raise InputError(
            f"bundle {bundle.id} was trained on flawd's own rendering, "
            "but this input needs a bundle trained on vendor images"
            if has_image_input
            else f"bundle {bundle.id} was trained on vendor images, and cannot read echoes"
        )
