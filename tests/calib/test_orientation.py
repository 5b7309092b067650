"""Labels for images with an EXIF orientation."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from calib.datasets.labels.reader import read_labels
from calib.datasets.orientation import read_orientation, transform_box
from edge.files.images import read_image
from tests.support.label_writers import (
    BOX,
    YOLO_BOX,
    format_coco,
    format_cvat,
    format_label_studio,
    format_labelme,
    format_voc,
    write_files,
)

STORED_BOX_ROTATED = (60, 10, 80, 50)  # BOX in the displayed frame, for orientation 6


def encode_image(orientation, size=(200, 100), image_format="JPEG", **options):
    """Return an image whose stored pixels are white inside BOX."""
    image, exif, buffer = Image.new("L", size), Image.Exif(), io.BytesIO()
    image.paste(255, BOX)
    exif[0x010F], exif[0x0112] = "camera maker", orientation
    image.save(buffer, image_format, exif=exif, **options)
    return buffer.getvalue()


def find_white_box(image_path):
    rows, columns = np.nonzero(read_image(image_path, 1)[..., 0] > 128)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def read_oriented(directory, files, orientation=6, size=(200, 100)):
    return read_labels(write_files(directory, files | {"a.jpg": encode_image(orientation, size)}))


def get_corners(annotation_index):
    assert annotation_index.errors == []
    (entry,) = annotation_index.entries.values()
    (label,) = entry.labels
    return label.corners


def format_label_files(width, height):
    """Return BOX in each format that states the image size, apart from COCO."""
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    shapes = json.loads(format_labelme([BOX[:2], BOX[2:]], "rectangle"))
    return {
        "a.xml": format_voc().replace("<object>", f"{size}<object>"),
        "a.json": json.dumps(shapes | {"imageWidth": width, "imageHeight": height}),
        "cvat.xml": format_cvat('box xtl="10" ytl="20" xbr="50" ybr="40"', width, height),
    }


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_format": "PNG"},
        {"image_format": "TIFF"},
        {"image_format": "TIFF", "big_tiff": 1},
    ],
)
def test_orientation_matches_decoder(tmp_path, orientation, options):
    image_path = tmp_path / "image"
    image_path.write_bytes(encode_image(orientation, **options))
    assert read_orientation(image_path) == orientation
    assert transform_box(BOX, (200, 100), orientation) == find_white_box(image_path)


@pytest.mark.parametrize("file_name", ["a.xml", "a.json", "cvat.xml"])
@pytest.mark.parametrize(
    ("size", "expected"), [((200, 100), STORED_BOX_ROTATED), ((100, 200), tuple(BOX))]
)
def test_stated_size_determines_frame(tmp_path, file_name, size, expected):
    files = {file_name: format_label_files(*size)[file_name]}
    assert get_corners(read_oriented(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("files", "orientation", "size"),
    [
        ({"a.txt": f"0 {YOLO_BOX}\n1 .5 .5 .1 .1"}, 6, (200, 100)),
        ({"a.xml": format_voc()}, 8, (200, 100)),
        ({"a.xml": format_label_files(200, 100)["a.xml"]}, 3, (200, 100)),
        ({"a.json": format_label_files(200, 100)["a.json"]}, 2, (200, 100)),
        ({"l.xml": format_label_files(100, 100)["cvat.xml"]}, 6, (100, 100)),
        ({"l.json": format_coco()}, 3, (200, 100)),
        ({"l.json": format_coco(info={"contributor": "another tool"})}, 6, (200, 100)),
    ],
)
def test_undetermined_frame_is_an_error(tmp_path, files, orientation, size):
    (error,) = read_oriented(tmp_path, files, orientation, size).errors
    assert f"{tmp_path / 'a.jpg'} has EXIF orientation {orientation} " in error
    assert "-auto-orient" in error


def test_image_without_boxes_needs_no_frame(tmp_path):
    annotation_index = read_oriented(tmp_path, {"a.txt": ""})
    assert (annotation_index.errors, len(annotation_index.entries)) == ([], 1)


def test_label_studio_json_uses_displayed_frame(tmp_path):
    files = {
        "l.json": format_label_studio(x=5, y=20, width=20, height=20, rectanglelabels=["crack"])
    }
    assert get_corners(read_oriented(tmp_path, files, orientation=3)) == tuple(BOX)


@pytest.mark.parametrize(
    ("text", "orientation", "expected", "has_warning"),
    [
        (format_coco(width=100, height=200), 6, tuple(BOX), False),
        (format_coco(info={"contributor": "Label Studio"}), 6, tuple(BOX), False),
        (format_coco(info={"contributor": "Label Studio"}), 3, tuple(BOX), False),
        (format_coco(box=(150, 20, 40, 20)), 6, (60, 150, 80, 190), False),
        (format_coco(), 6, tuple(BOX), True),
    ],
)
def test_coco_frame(tmp_path, text, orientation, expected, has_warning):
    annotation_index = read_oriented(tmp_path, {"l.json": text}, orientation)
    assert get_corners(annotation_index) == expected
    assert (
        any("EXIF orientation" in warning for warning in annotation_index.warnings) == has_warning
    )
