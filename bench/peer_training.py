"""Train YOLO26n on DIRECTORY/train, from `flawd simulate --dataset`, into DIRECTORY/peer.pt.

In the peers' environment: python -m bench.peer_training DIRECTORY EPOCHS WIDTH
"""

import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from bench.peer_setup import import_ultralytics
from export.training.batches import count_loader_workers

ON_GPU = torch.cuda.is_available()
BATCH_SIZE = 128 if ON_GPU else 32
LOADER_COUNT = min(4, count_loader_workers())


def wrap_with_autocast(original_predict):
    """Run the layers in BF16 and the loss in FP32, as flawd does on a CPU with native BF16."""

    def predict_with_autocast(network, *arguments, **options):
        with torch.autocast("cpu", torch.bfloat16, enabled=network.training):
            raw = original_predict(network, *arguments, **options)
        return tree_map_only(torch.Tensor, torch.Tensor.float, raw)

    return predict_with_autocast


def configure_trainer(trainer):
    trainer.model.to(memory_format=torch.channels_last)  # faster, with the same results
    trainer.read_results_csv = dict  # avoids importing Polars just to copy the log


def main(directory, epochs, width):
    dataset_directory, output_directory = directory / "train", directory / "peer"
    # The trainer validates after each epoch. Limit that overhead to a few images.
    validation_list = output_directory / "validation.txt"
    output_directory.mkdir(parents=True, exist_ok=True)
    validation_list.write_text(
        "".join(f"{path}\n" for path in sorted((dataset_directory / "images").iterdir())[:64])
    )
    names = (dataset_directory / "data.yaml").read_text().split("names:")[1].split("flawd:")[0]
    (output_directory / "data.yaml").write_text(
        f"train: {dataset_directory / 'images'}\nval: {validation_list}\nnames:{names}"
    )
    model = import_ultralytics().YOLO("yolo26n.yaml")
    if not ON_GPU and torch.cpu._is_avx512_bf16_supported():
        model_class = type(model.model)
        model_class.predict = wrap_with_autocast(model_class.predict)
    model.add_callback("on_train_start", configure_trainer)
    # Colour and direction distinguish the classes, so neither is augmented.
    no_augmentation = dict.fromkeys(
        ("hsv_h", "hsv_s", "hsv_v", "fliplr", "mosaic", "scale", "translate"), 0
    )
    model.train(
        data=output_directory / "data.yaml",
        epochs=epochs,
        imgsz=width,
        rect=True,
        batch=BATCH_SIZE,
        nbs=BATCH_SIZE,
        optimizer="AdamW",
        lr0=0.002,
        warmup_epochs=0.1,
        warmup_bias_lr=0,
        workers=LOADER_COUNT,
        amp=False,
        plots=False,
        pretrained=False,
        project=output_directory,
        name="run",
        exist_ok=True,
        device=0 if ON_GPU else "cpu",
        **no_augmentation,
    )
    (output_directory / "run/weights/last.pt").rename(directory / "peer.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3]))
