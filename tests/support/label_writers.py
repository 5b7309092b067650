"""Label files as each tool writes them, for an image of 200 x 100 pixels."""

import json

import numpy as np

from calib.datasets.labels.reader import read_labels
from edge.core.image_codec import encode_png

BOX = [10, 20, 50, 40]
BLACK_PNG = encode_png(np.zeros((100, 200, 3), np.uint8))
YOLO_BOX = "0.15 0.3 0.2 0.2"


def format_voc(name="crack", box=BOX, image_name="a.png", extra_xml=""):
    edges = "".join(
        f"<{edge}>{value}</{edge}>"
        for edge, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    element = f"<object><name>{name}</name>{extra_xml}<bndbox>{edges}</bndbox></object>"
    return f"<annotation><filename>{image_name}</filename>{element}</annotation>"


def format_robndbox(**overrides):
    """Return roLabelImg's XML for BOX, as an upright box rotated by 90 degrees."""
    fields = {"cx": 30, "cy": 30, "w": 20, "h": 40, "angle": 1.5707963} | overrides
    shape = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
    element = f"<type>robndbox</type><name>crack</name><robndbox>{shape}</robndbox>"
    return f"<annotation><object>{element}</object></annotation>"


def format_coco(
    box=(10, 20, 40, 20),
    image_name="a.png",
    width=200,
    height=100,
    name="crack",
    info=None,
    **annotation_fields,
):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": image_name, "width": width, "height": height}],
            "categories": [{"id": 10, "name": name}, {"id": 9, "name": "void"}],
            "annotations": [{"image_id": 1, "category_id": 10, "bbox": box, **annotation_fields}],
        }
        | ({"info": info} if info else {})
    )


def format_labelme(points, shape_type):
    shape = {"label": "crack", "points": points, "shape_type": shape_type}
    return json.dumps({"shapes": [shape], "imagePath": "..\\old\\name.png", "imageWidth": None})


def format_cvat(shape, width=200, height=100):
    image = (
        f'<image name="a.png" width="{width}" height="{height}"><{shape} label="crack"/></image>'
    )
    return f"<annotations>{image}</annotations>"


def format_label_studio(**value):
    annotations = [{"result": [{"value": value}]}, {"result": [], "was_cancelled": True}]
    data = {"image": "/data/upload/3/0a1b2c3d-a.png"}
    return json.dumps([{"data": data, "annotations": annotations}])


def write_files(root, files):
    """Write `files`, a mapping from path to text or bytes. None writes a black image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = BLACK_PNG if content is None else content
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read_dataset(directory, files):
    """Write `files` and the black image a.png to `directory`, and read them."""
    return read_labels(write_files(directory, {"a.png": None} | files))
