"""The `train`, `export` and `evaluate` commands."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from edge.commands.options import JsonOption, SeedOption
from edge.core.errors import UNKNOWN_RATE_TEXT, InputError, escape_unprintable

SizeOption = Annotated[
    str | None, Option(metavar="WxH", help="Network input size, in multiples of 32.")
]
TaskOption = Annotated[Literal["rail", "wheel"], Option(help="What a vendor's images show.")]
DataOption = Annotated[Path | None, Option(help="Labelled images. Default: the simulator.")]


def _parse_size(text: str | None, multiple: int = 32) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)x(\d+)", text.lower())
    if not match or any(
        int(side) % multiple or not 32 <= int(side) <= 2048 for side in match.groups()
    ):
        constraint = f", in multiples of {multiple}" if multiple > 1 else ""
        raise InputError(
            f"--size {text}: expected WxH such as 1024x416, from 32 to 2048{constraint}"
        )
    return int(match[1]), int(match[2])


def train(
    source: Annotated[
        str, Argument(help="rail or wheel for the simulator, or a labelled directory.")
    ],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    model: Literal["compact", "ut-yolo", "faster-rcnn"] = "compact",
    steps: Annotated[
        int | None, Option(min=1, help="Default: 30 epochs of a dataset; 500 with --init.")
    ] = None,
    batch: Annotated[int | None, Option(min=1)] = None,
    seed: SeedOption = 0,
    learning_rate_scale: Annotated[
        float | None, Option("--pace", min=1e-6, help="Multiplies the learning rate.")
    ] = None,
    init: Annotated[str | None, Option(help="Fine-tune a checkpoint, or rail or wheel.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run saved in --out.")] = False,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations without improvement.")
    ] = None,
    task: TaskOption = "rail",
    size: SizeOption = None,
    fold: Annotated[
        bool, Option("--fold", help="Fold each wheel revolution into one image.")
    ] = False,
    backbone: Literal["resnet50", "resnet18"] = "resnet50",
    pretrained: Annotated[str | None, Option(help="The backbone's hub name or directory.")] = None,
    kmeans: Annotated[bool, Option("--kmeans", help="Fit the anchors to the labels.")] = False,
    adamw: Annotated[
        bool, Option("--adamw", help="Faster R-CNN: use AdamW instead of the paper's SGD schedule.")
    ] = False,
) -> None:
    """Train a detector on labelled B-scans."""
    from export.training.run import run_training
    from export.training.train_config import TrainConfig
    from export.training.training_log import get_curves_path, get_log_path

    task = "wheel" if fold else task
    run_training(
        TrainConfig(
            source,
            out,
            model,
            steps,
            batch,
            seed,
            learning_rate_scale,
            init,
            resume,
            patience,
            task,
            _parse_size(size),
            fold,
            backbone,
            pretrained,
            kmeans,
            adamw,
        )
    )
    print(f"wrote {out}, {get_log_path(out)} and {get_curves_path(out)}")


def _split_names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def export(
    model: Annotated[
        str,
        Argument(
            help="A .pt2 or ONNX file, a checkpoint, a Faster R-CNN state dict, rail or wheel."
        ),
    ],
    out: Annotated[
        Path,
        Option(help="The bundle to write; or an .engine or .onnx file, with the bundle beside it."),
    ],
    calibration: Annotated[
        Path | None, Option(help="Unlabelled images or recordings: a file or a directory.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="NAME,...", help="The model's classes, in its order.")
    ] = None,
    landmarks: Annotated[
        str | None, Option(metavar="NAME,...", help="The classes that raise no alarm.")
    ] = None,
    engine_directory: Annotated[
        Path | None, Option(help="For the .onnx and .engine files. Default: that of --out.")
    ] = None,
    data: DataOption = None,
    key: Annotated[Path | None, Option(help="Sign with this private key.")] = None,
    max_images: Annotated[
        int, Option("--pictures", min=8, help="Maximum images for threshold and for gate.")
    ] = 4000,
    threshold: Annotated[
        float | None, Option(min=0.01, max=0.999, help="Default: chosen on labels, or else 0.25.")
    ] = None,
    min_recall: Annotated[
        float,
        Option(min=0, max=1, help="Reject a model with a lower recall on the labelled flaws."),
    ] = 0.8,
    instrument: Annotated[
        list[str] | None,
        Option(help="Allow only these instruments. The first reads echo lists in --calibration."),
    ] = None,
    plans: Annotated[
        bool, Option("--plans", help="Also pack the TensorRT engines into the bundle.")
    ] = False,
    seed: SeedOption = 0,
    task: Annotated[
        Literal["rail", "wheel"] | None, Option(help="What the images show. Default: rail.")
    ] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="The network's input size.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="The model expects BGR channel order.")] = False,
) -> None:
    """Turn a model into a bundle, and into FP16 and INT8 TensorRT engines."""
    from export.api import export_model

    result = export_model(
        model,
        calibration,
        _split_names(classes),
        _parse_size(size, 1),
        output_directory=engine_directory or out.parent,
        labelled_data=data,
        landmark_names=_split_names(landmarks),
        task=task,
        instruments=instrument or (),
        bgr=bgr,
        threshold=threshold,
        min_recall=min_recall,
        max_images=max_images,
        seed=seed,
        signing_key=key,
        pack_plans=plans,
        output_file=out,
        report=lambda line: print(escape_unprintable(line), flush=True),
    )
    lines = [f"wrote {path}" for path in result.onnx_paths.values()]
    for engine in result.engines.values():
        lines.append(f"wrote {engine.path}: for {engine.tensorrt} on {engine.gpu}")
    signature = "signed" if key else "not signed"
    lines.append(f"wrote {result.bundle_path}: bundle {result.bundle_id}, {signature}")
    print("\n".join(map(escape_unprintable, lines)))


def evaluate(
    model: Annotated[
        str,
        Argument(help="A checkpoint, bundle or ONNX file; or rail or wheel for a built-in bundle."),
    ],
    data: DataOption = None,
    simulated: Annotated[
        int | None,
        Option(min=1, help="Run the full pipeline on N km, or N flawed and N flaw-free wheels."),
    ] = None,
    max_images: Annotated[
        int, Option("--pictures", min=8, help="Maximum number of images.")
    ] = 4000,
    seed: SeedOption = 1,
    graph: Annotated[
        str | None, Option(help="One of a bundle's graphs, such as tensorrt-int8.")
    ] = None,
    instrument: Annotated[
        str | None, Option(help="The instrument profile for --simulated.")
    ] = None,
    use_all_splits: Annotated[
        bool, Option("--all", help="Use all of --data, not only its test split.")
    ] = False,
    html: Annotated[
        Path | None, Option(help="Write an HTML report with curves and missed flaws.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Score a checkpoint, a bundle or an ONNX file."""
    from edge.app.table_output import print_table
    from export.evaluation.evaluate import evaluate_model
    from export.evaluation.model_loading import EvalConfig

    print_table(
        evaluate_model(
            EvalConfig(
                model, data, simulated, max_images, seed, graph, instrument, use_all_splits, html
            )
        ),
        as_json,
        UNKNOWN_RATE_TEXT,
    )
