"""Invalid labels: each error names the file, the line or element, the field and its value."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.datasets.labels.yolo_line import parse_line
from edge.core.errors import InputError
from tests.support.label_writers import (
    YOLO_BOX,
    format_coco,
    format_cvat,
    format_label_studio,
    format_labelme,
    format_robndbox,
    format_voc,
    read_dataset,
)

STUDIO_BOX = {"x": 5, "y": 20, "width": 20, "height": 20, "rectanglelabels": ["crack"]}


def format_studio_results(*overrides):
    (task,) = json.loads(format_label_studio(**STUDIO_BOX))
    task["annotations"] = [{"result": [{"value": STUDIO_BOX} | item for item in overrides]}]
    return json.dumps([task])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"crack {YOLO_BOX}", "column 1 (class) is 'crack'; expected an integer"),
        (f"-1 {YOLO_BOX}", "column 1 (class) is '-1'"),
        (f"2 {YOLO_BOX}", "column 1 (class) is 2; expected the index of a named class: 0 to 1"),
        ("0 30 30 40 20", "column 2 (x_center) is '30'; expected a fraction of the image width"),
        ("0 1.3 0.3 0.2 0.2", "column 2 (x_center) is '1.3'"),
        ("0;;0.3;0.2;0.2;0.2", "column 2 (x_center) is ''"),
        ("0 0.15 O.3 0.2 0.2", "column 3 (y_center) is 'O.3'"),
        ("0 0.15 0.3 0 0.2", "column 4 (width) is '0'; expected a positive"),
        ("0 0.15 0.3 0.2 20", "column 5 (height) is '20'"),
        ("0 0.15 0.3 0.2", "column 5 (height) is missing"),
        (f"0 {YOLO_BOX} 0.97", "column 6 is '0.97'; expected the end of the line"),
        (f"0 {YOLO_BOX} 0.97 4", "column 7 (y) is '4'"),
        ("0 .1 .1 .2 .1 .2 .2 .1", "column 9 (y) is missing"),
    ],
)
def test_yolo_error_names_line_and_column(tmp_path, line, expected):
    files = {"a.txt": f"1 .5 .5 .1 .1\r\n\r\n{line}\r\n", "classes.txt": "crack\nvoid"}
    (error,) = read_dataset(tmp_path, files).errors
    assert error.startswith(f"{tmp_path / 'a.txt'}: line 3: {expected}")


def test_every_invalid_yolo_line_is_reported(tmp_path):
    errors = read_dataset(tmp_path, {"a.txt": f"x\n0 {YOLO_BOX}\ny"}).errors
    assert [error.split(": ")[1] for error in errors] == ["line 1", "line 3"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            format_voc(box=[10, "2O", 50, 40]),
            "line 8: bndbox/ymin is '2O'; expected a finite number",
        ),
        (
            format_voc(box=[10, 20, "1,050", 40]),
            "line 9: bndbox/xmax is '1,050'; expected 1050 or 1.050",
        ),
        (format_voc().replace("<ymax>40</ymax>", ""), "line 6: bndbox/ymax is missing"),
        (format_voc(box=[50, 20, 10, 40]), "xmax is 10; expected more than xmin=50"),
        (format_voc(box=[10, 120, 50, 140]), "ymin is 120; expected less than 100"),
        (format_voc(box=[0.05, 0.2, 0.25, 0.4]), "expected pixels, not fractions"),
        (format_voc(name=" "), "line 4: object/name is ' '"),
        (format_voc().replace("bndbox", "circle"), "line 4: object 'crack' has only name, circle"),
        (format_voc().replace("object", "item"), "line 6: bndbox has no enclosing object"),
        (format_voc(extra_xml="<angle>30</angle>"), "line 6: object/angle is 30.0; expected 0"),
        (format_robndbox(angle=35), "robndbox/angle is 35.0; expected radians"),
        (format_robndbox(w=-4), "robndbox/w is -4.0; expected a positive width"),
        (format_cvat('box xtl="1" ytl="2" xbr="5"'), "line 4: box/@ybr is missing"),
        (format_cvat('polygon points="1,2;3,x;5,6"'), "line 4: polygon/@points, y2 is 'x'"),
        (format_cvat("cuboid"), "line 4: the shape is a cuboid"),
    ],
)
def test_xml_error_names_line_and_field(tmp_path, text, expected):
    text = "\n" + text.replace("><", ">\n<")
    error = read_dataset(tmp_path, {"a.xml": text}).errors[0]
    assert error.startswith(f"{tmp_path / 'a.xml'}: line ")
    assert expected in error


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            format_coco(box=[10, 20, "wide", 20]),
            "annotations[0].bbox[2] is 'wide'; expected a valid num",
        ),
        (format_coco(box=[10, 20, 40, -2]), "annotations[0]: bbox[3] (height) is -2.0"),
        (
            format_coco(box=[10, 20, 40, 20, 5]),
            "annotations[0]: bbox is [10.0, 20.0, 40.0, 20.0, 5.0]",
        ),
        (format_coco(box=None, segmentation={"counts": "a"}), "annotations[0]: bbox is missing"),
        (format_coco(box=[0.05, 0.2, 0.2, 0.2]), "expected pixels, not fractions"),
        (format_coco(bbox_mode=0), "annotations[0]: bbox_mode is 0"),
        (format_coco(box=[10, 20, 50, 40], area=800), "fits [left, top, right, bottom]"),
        (
            format_coco(category_id=3),
            "annotations[0]: category_id is 3; expected an id in categories",
        ),
        (format_coco(image_id=[1]), "annotations[0].image_id is [1]"),
        (
            format_coco().replace('"id": 9', '"id": 10'),
            "categories[1].id is 10; expected a unique id",
        ),
        (format_coco().replace("file_name", "path"), "images[0].file_name is missing"),
        (format_labelme([[1, 2], [3, "x"]], "rectangle"), "shapes[0].points[1][1] is 'x'"),
        (format_labelme([[1, 2]], "circle"), "shapes[0]: points is [(1.0, 2.0)]"),
        (format_label_studio(**STUDIO_BOX | {"y": "top"}), "a.png: result[0]: y is 'top'"),
        (format_label_studio(rle=[1]), "result[0]: value has rle"),
        (format_studio_results({"to_name": "a"}, {"to_name": "b"}), "result[1]: to_name is 'b'"),
        (format_studio_results({"original_width": 100, "original_height": 200}), "is (100.0, 200"),
    ],
)
def test_json_error_names_field(tmp_path, text, expected):
    (error,) = read_dataset(tmp_path, {"a.json": text}).errors
    assert error.startswith(f"{tmp_path / 'a.json'}: ")
    assert expected in error


def test_discarded_label_studio_annotation_is_reported(tmp_path):
    text = format_label_studio(**STUDIO_BOX).replace(
        '"was_cancelled": true', '"was_cancelled": false'
    )
    assert "none of its 2 annotations" in read_dataset(tmp_path, {"l.json": text}).warnings[0]


VALID_ROWS = st.tuples(
    st.integers(0, 99),
    st.sampled_from([4, 6, 8, 12]).flatmap(
        lambda count: st.lists(st.floats(0.001, 1), min_size=count, max_size=count)
    ),
)
SEPARATORS = st.sampled_from([" ", "  ", "\t", ";", "; ", ", "])


@given(VALID_ROWS, SEPARATORS, st.sampled_from(".,"), st.sampled_from(["f", "e"]))
def test_parse_line_round_trip(row, separator, decimal_mark, notation):
    class_index, values = row
    cells = [f"{value:.9{notation}}".replace(".", decimal_mark) for value in values]
    label = parse_line("a.txt: line 1", separator.join([str(class_index), *cells]))
    actual = label.points
    if len(values) == 4:
        left, top, right, bottom = actual
        actual = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    assert label.class_index == class_index
    assert actual == pytest.approx(values, abs=1e-8)


@given(
    VALID_ROWS,
    SEPARATORS,
    st.integers(0, 12),
    st.sampled_from(["nan", "inf", "-3", "2.5", "0_1", "0.1.2", "crack", "5%"]),
)
def test_parse_line_names_corrupted_column(row, separator, index, invalid_cell):
    cells = [str(row[0]), *map(str, row[1])]
    index %= len(cells)
    cells[index] = invalid_cell
    with pytest.raises(InputError) as raised:
        parse_line("a.txt: line 7", separator.join(cells))
    assert str(raised.value).startswith(f"a.txt: line 7: column {index + 1} (")
    assert f" is {invalid_cell!r}; expected " in str(raised.value)
