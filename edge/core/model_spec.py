"""The specification of a model's input and classes."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from edge.core.letterbox import LetterboxConfig
from edge.core.toml_config import StrictModel

Task = Literal["rail", "wheel"]
# rail-1 and wheel-1 are rendered by flawd. The others are a vendor's images: unchanged ("picture"),
# or full wheel revolutions that are folded to the input size ("folded").
Rendering = Literal["rail-1", "wheel-1", "picture", "folded"]
ClassName = Annotated[str, Field(min_length=1, max_length=64)]


class ModelSpec(StrictModel):
    """A detector's input format and class names."""

    task: Task
    rendering: Rendering
    height: int = Field(ge=32, le=2048)
    width: int = Field(ge=32, le=2048)
    planes: Literal[1, 3]
    flaws: tuple[ClassName, ...] = Field(min_length=1, max_length=256)
    landmarks: tuple[ClassName, ...] = ()
    origin: str  # of the training data; "simulated" is shown with each result
    # None for native renderings, which already have the network's input size.
    fitting: LetterboxConfig | None = Field(
        default=None, exclude_if=lambda fitting: fitting is None
    )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.flaws + self.landmarks

    @property
    def is_native_rendering(self) -> bool:
        return self.rendering in ("rail-1", "wheel-1")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.planes
