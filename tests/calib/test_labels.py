import json
from itertools import islice

import numpy as np
import pytest

from calib.calibration_set import select_calibration_set
from calib.datasets.dataset import SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, create_model_spec
from calib.datasets.labels.reader import read_labels
from calib.datasets.splits import infer_recording_name, split_dataset
from edge.core.image_codec import encode_png
from testkit.cli_runner import run_cli
from tests.support.label_writers import (
    BOX,
    format_coco,
    format_cvat,
    format_label_studio,
    format_labelme,
    format_robndbox,
    format_voc,
    read_dataset,
)


def write_dataset(root, files):
    (root / "Images").mkdir()
    (root / "Images/a.png").write_bytes(encode_png(np.zeros((100, 200, 3), np.uint8)))
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    return root


@pytest.mark.parametrize(
    ("name", "images", "boxes"), [("voc", 119, 307), ("yolo", 48, 127), ("coco", 10, 41)]
)
def test_real_label_files_give_expected_counts(shared_data, tmp_path, name, images, boxes):
    summary = json.loads(
        run_cli(
            "dataset", shared_data / "labels" / name, "--json", "--sheet", tmp_path / "sheet.png"
        ).stdout
    )
    assert (summary["format"], summary["images"], summary["boxes"]) == (name, images, boxes)
    assert (tmp_path / "sheet.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": format_voc()},
        {"a.xml": format_robndbox()},
        {"l.json": format_coco(area=800, bbox_mode=1)},
        {"A.XML": format_voc(" crack ", ["10.0", "20,0", 50, 40], r"C:\scans\a")},
        {"labels.json": "\ufeff" + format_coco(image_name="elsewhere/a.png")},
        {"a.txt": "\ufeff1\t0.15 0,3 0.2 0.2\r\n\r\n", "data.yaml": "names: {0: no, 1: crack}"},
        {"a.txt": "0 0.15 0.3 0.2 0.2", "classes.txt": "crack\n"},
        {"a.txt": "0 .05 .2 .25 .3 .1 .4", "obj.names": "crack"},
        {"a.txt": "0 0.15 0.3 0.2 0.2\n" * 2, "classes.txt": "crack"},
        {"a.xml": format_voc(), "a.txt": "0 0.15 0.3 0.2 0.2"},
        {"train.json": format_coco(), "trainval.json": format_coco()},
        {"l.json": format_coco(box=[], segmentation=[[10, 20, 50, 30, 20, 40]])},
        {"a.json": format_labelme([[50, 40], [10, 20]], "rectangle")},
        {"a.json": format_labelme([[10, 20], [50, 30], [20, 40]], "polygon")},
        {"l.xml": format_cvat('box xtl="10" ytl="20" xbr="50" ybr="40"')},
        {"l.xml": format_cvat('box xtl="20" ytl="10" xbr="40" ybr="50" rotation="90"')},
        {"l.json": format_coco(box=(20, 10, 20, 40), attributes={"rotation": 90})},
        {"0a1b2c3d-a.txt": "0 .15 .3 .2 .2 .5 .5", "d.yaml": "names: [crack]\nkpt_shape: [1, 2]"},
        {"l.xml": format_cvat('polygon points="10,20;50.0,30;20,40"')},
        {"l.xml": format_cvat('ellipse cx="30" cy="30" rx="20" ry="10"')},
        {"l.json": format_label_studio(x=5, y=20, width=20, height=20, rectanglelabels=["crack"])},
        {
            "l.json": format_label_studio(
                x=25, y=20, width=10, height=40, rotation=90, labels=["crack"]
            )
        },
        {
            "l.json": format_label_studio(
                points=[[5, 20], [25, 30], [10, 40]], polygonlabels=["crack"]
            )
        },
    ],
)
def test_all_formats_give_the_same_box(tmp_path, files):
    annotation_index = read_labels(write_dataset(tmp_path, files))
    (entry,) = annotation_index.entries.values()
    assert (entry.class_names, annotation_index.errors) == (["crack"], [])
    assert entry.labels[0].corners == pytest.approx(BOX)


@pytest.mark.parametrize("angle_rad", [np.pi / 6, 5 * np.pi / 6])
def test_robndbox_gives_enclosing_box(tmp_path, angle_rad):
    text = format_robndbox(cx=100, cy=50, w=40, h=10, angle=angle_rad)
    (entry,) = read_dataset(tmp_path, {"a.xml": text}).entries.values()
    assert entry.labels[0].corners == pytest.approx((80.18, 35.67, 119.82, 64.33), abs=0.01)


def test_voc_object_with_two_shapes_gives_two_boxes(tmp_path):
    shape = "<bndbox><xmin>60</xmin><ymin>5</ymin><xmax>70</xmax><ymax>15</ymax></bndbox>"
    (entry,) = read_dataset(tmp_path, {"a.xml": format_voc(extra_xml=shape)}).entries.values()
    assert [label.corners for label in entry.labels] == [(60, 5, 70, 15), tuple(BOX)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", format_voc(box=[300, 20, 350, 40]), "is outside a.png"),
        ("a.xml", format_voc(box=[50, 20, 10, 40]), "no area"),
        ("a.xml", format_voc()[:-5], "cannot be read"),
        ("b.xml", format_voc(image_name="b.png"), "image b is missing"),
        ("b.json", format_coco(image_name="b.png"), "image b.png is missing"),
        ("b.json", format_coco(box=(1, 2, 3)), "bbox"),
        ("a.txt", "0 30 30 40 20", "column 2 (x_center) is '30'"),
        ("a.txt", "0 0.1 0.2 0.3", "line 1"),
        ("a.json", '{"regions": []}', "its format is not supported"),
        ("l.json", format_coco(width=400, height=200), "size 400 x 200"),
        ("l.xml", format_cvat('box xtl="1" ytl="2" xbr="5" ybr="4"', width=100), "size 100 x 100"),
        ("l.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("l.json", format_label_studio(rle=[1], brushlabels=["crack"]), "only rectangles"),
        ("landmarks.txt", "hole", "has no class 'hole'"),
        ("a.txt", "0.5 0.1 0.2 0.3 0.1", "column 1 (class) is '0.5'"),
    ],
)
def test_label_error_names_its_file(tmp_path, name, text, cause):
    result = run_cli("dataset", write_dataset(tmp_path, {"a.txt": ""} | {name: text}), check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f"flawd: {tmp_path / name}")
    assert cause in result.stderr


def test_simulated_dataset_round_trips_and_splits_by_recording(tmp_path):
    run_cli("simulate", "rail", "--seed", 3, "--dataset", tmp_path, "--pictures", 120)
    annotation_index, simulated = read_labels(tmp_path), SimulatedDataset("rail")
    spec = create_model_spec(annotation_index, "rail", None, False)
    assert spec == simulated.spec
    recordings = [
        {infer_recording_name(entry) for entry in subset}
        for subset in split_dataset(annotation_index).subsets.values()
    ]
    assert all(recordings)
    assert sum(map(len, recordings)) == len(set.union(*recordings))
    boxes_by_image = {
        sample.image.tobytes(): sample.boxes
        for sample in islice(simulated.iter_split_samples("train", 3), 120)
    }
    for sample in ImageDataset(annotation_index, spec).iter_split_samples("test", 0):
        assert sample.boxes.corners == pytest.approx(
            boxes_by_image[sample.image.tobytes()].corners, abs=0.01
        )


def test_augmented_and_folded_boxes_overlap_their_flaws(tmp_path):
    image = np.zeros((100, 800, 3), np.uint8)
    image[20:40, 380:440] = 255
    (tmp_path / "a.png").write_bytes(encode_png(image))
    (tmp_path / "a.xml").write_text(format_voc(box=[380, 20, 440, 40]))
    annotation_index = read_labels(tmp_path)
    for folded in (False, True):
        for sample in islice(
            ImageDataset(
                annotation_index, create_model_spec(annotation_index, "wheel", None, folded)
            ).iter_training_samples(0, 0),
            10,
        ):
            box_mask = np.zeros(sample.image.shape[:2], bool)
            for left, top, right, bottom in sample.boxes.corners.round().astype(int):
                box_mask[top:bottom, left:right] = True
            flaw_mask = sample.image[..., 0] > 128
            assert len(sample.boxes) == 1 + folded
            assert (box_mask & flaw_mask).sum() > 0.8 * (box_mask | flaw_mask).sum()


def test_calibration_set_covers_all_classes_weak_flaws_and_lowest_noise():
    pool = list(islice(SimulatedDataset("rail").iter_split_samples("calibration", 0), 600))
    selected = select_calibration_set(pool, 40)
    weak_flaw_labels = {
        int(label)
        for sample in selected
        for label, strength in zip(sample.boxes.label, sample.strength, strict=True)
        if strength == 3
    }
    assert {int(label) for sample in selected for label in sample.boxes.label} == set(range(17))
    assert len(weak_flaw_labels) >= 12
    assert min(sample.image.mean() for sample in selected) == min(
        sample.image.mean() for sample in pool
    )
