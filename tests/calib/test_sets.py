"""Complete data sets, in the directory layouts that labelling tools and users produce."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.datasets.contact_sheet import render_contact_sheet
from calib.datasets.image_dataset import ImageDataset, create_model_spec, load_sample
from calib.datasets.labels.reader import read_labels
from calib.datasets.splits import split_dataset
from edge.core.image_codec import cv2, encode_png
from edge.reports.fonts import can_draw_text
from testkit.cli_runner import run_cli
from tests.support.label_writers import (
    YOLO_BOX,
    format_coco,
    format_cvat,
    format_label_studio,
    format_labelme,
    format_voc,
    write_files,
)


def write_and_read_labels(root, files):
    return read_labels(write_files(root, files))


def get_class_names_by_path(annotation_index):
    assert annotation_index.errors == []
    return {
        entry.path.relative_to(annotation_index.root).as_posix(): entry.class_names
        for entry in annotation_index.entries.values()
    }


def create_labelled_files(stems, get_class_name=lambda stem: "crack"):
    images = {f"{stem}.png": None for stem in stems}
    return images | {f"{stem}.xml": format_voc(get_class_name(stem)) for stem in stems}


def test_class_list_applies_per_directory(tmp_path):
    files = {"images/train/a.png": None, "images/val/b.png": None}
    files |= {"labels/train/a.txt": f"0 {YOLO_BOX}", "labels/train/classes.txt": "crack\nvoid"}
    files |= {"labels/val/b.txt": f"1 {YOLO_BOX}", "labels/val/classes.txt": "void\ncrack"}
    assert list(get_class_names_by_path(write_and_read_labels(tmp_path, files)).values()) == [
        ["crack"],
        ["crack"],
    ]


@pytest.mark.parametrize(
    ("files", "order"),
    [
        ({"l.json": format_coco()}, ["void", "crack"]),
        ({"a.xml": format_voc(), "Classes.TXT": "void\r\n\r\nCrack\r\n"}, ["void", "Crack"]),
        ({"a.xml": format_voc("de\u0301faut"), "classes.txt": "d\u00e9faut"}, ["d\u00e9faut"]),
        ({"a.xml": format_voc("weld"), "b.xml": format_voc(), "b.png": None}, ["crack", "weld"]),
    ],
)
def test_classes_keep_dataset_order(tmp_path, files, order):
    assert write_and_read_labels(tmp_path, files | {"a.png": None}).classes == order


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": f"0 {YOLO_BOX}", "classes.txt": "x\ny", "d.yaml": "names: [y, x]"}, "disagree"),
        ({"a.xml": format_voc(), "l.json": format_coco(name="scale")}, "is crack, but scale in"),
        ({"a.xml": format_voc(), "lost.xml": format_voc(box=[60, 5, 70, 15])}, "and so does"),
        (
            {
                "r/b.png": None,
                "r/c.png": None,
                "r/c.xml": format_voc(),
                "s/b.xml": format_voc(image_name=""),
            },
            "missing",
        ),
        ({"images/val/b.png": None, "labels/train/b.txt": ""}, "missing"),
        ({"a.txt": "", "classes.txt": ""}, "must list the classes"),
        (
            {"r1/b.png": None, "r2/c.png": None, "l.json": format_coco(image_name="r2/b.png")},
            "missing",
        ),
        ({"i/r1/b.png": None, "i/r2/c.png": None, "l/r2/b.txt": ""}, "missing"),
        ({"a.jpg": None, "a.txt": ""}, "may be"),
        ({"a.xml": format_voc(), "b.png": None, "b.txt": f"0 {YOLO_BOX}"}, "need a classes.txt"),
        ({"a.xml": format_voc("核伤").encode("gbk")}, "encoding"),
        ({"a.txt": "", "classes.txt": "трещина".encode("cp1251")}, "encoding"),
        (
            {"a.xml": format_voc(), "a.png": encode_png(np.full((100, 200, 1), 4095, np.uint16))},
            "bit depth is 16",
        ),
        (
            {"b.xml": format_voc(), "b.tif": cv2.imencode(".tif", np.ones((9, 9), "f4"))[1]},
            "bit depth",
        ),
    ],
)
def test_ambiguous_dataset_error_names_the_cause(tmp_path, files, cause):
    assert cause in write_and_read_labels(tmp_path, {"a.png": None} | files).errors[0]


@pytest.mark.parametrize("encoding", ["GBK", "UTF-16", "UTF-8"])
def test_xml_is_decoded_with_declared_encoding(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>{format_voc("核伤")}'
    assert write_and_read_labels(
        tmp_path, {"a.png": None, "a.xml": text.encode(encoding)}
    ).classes == ["核伤"]


@pytest.mark.parametrize(
    ("files", "others"),
    [
        ({"a.xml": format_voc(), "sound/s.png": None}, {"sound/s.png": []}),
        ({"a.xml": format_voc(), "all/a.png": None, "runs/detect/results.png": None}, {}),
        ({"l.json": format_coco(), "not_ok/b.png": None, "normal_beam/c.png": None}, {}),
        (
            {
                "a.xml": format_voc(),
                "b.png": None,
                "b.json": '{"shapes": [], "flags": {"crack": true}}',
            },
            {},
        ),
        ({"a.xml": format_voc(), "masks/a.png": None, "test/t.png": None}, {}),
        (
            {"l.json": format_coco(), "b.png": None, "no_defect/s.png": None},
            {"no_defect/s.png": []},
        ),
        (
            {
                "a.xml": format_voc(),
                "test.png": None,
                "test.txt": f"0 {YOLO_BOX}",
                "classes.txt": "crack",
            },
            {"test.png": ["crack"]},
        ),
        ({"a.xml": format_voc(image_name="b.png"), "b.png": None}, {"b.png": []}),
    ],
)
def test_every_unlabelled_image_is_counted_in_a_warning(tmp_path, files, others):
    annotation_index = write_and_read_labels(tmp_path, {"a.png": None} | files)
    assert get_class_names_by_path(annotation_index) == {"a.png": ["crack"]} | others
    reported_count = sum(
        int(warning.split()[0])
        for warning in annotation_index.warnings
        if "have no labels" in warning
    )
    assert reported_count == len(annotation_index.file_index.images) - sum(
        map(bool, get_class_names_by_path(annotation_index).values())
    )


def test_unlabelled_sibling_of_labelled_directory_is_flaw_free(tmp_path):
    other = encode_png(np.ones((9, 9, 3), np.uint8))
    files = create_labelled_files(["run1/a"]) | {"run2/a.png": other, "Visualization/a.png": other}
    files |= {"run3/b.png": other, "run3/boxes.csv": ""}
    assert get_class_names_by_path(write_and_read_labels(tmp_path, files)) == {
        "run1/a.png": ["crack"],
        "run2/a.png": [],
    }


def test_test_split_excludes_trained_images_after_dataset_changes(tmp_path):
    def load_dataset(trained_fingerprints=frozenset()):
        annotation_index = read_labels(tmp_path)
        return ImageDataset(
            annotation_index,
            create_model_spec(annotation_index, "rail", None, False),
            trained_fingerprints=trained_fingerprints,
        )

    write_files(tmp_path, create_labelled_files([f"run{run}_0" for run in range(30)]))
    trained_fingerprints = frozenset(
        entry.fingerprint for entry in load_dataset().get_split_entries("train")
    )
    write_files(tmp_path, create_labelled_files(["run30_0", "run31_0"]))
    assert trained_fingerprints & {
        entry.fingerprint for entry in load_dataset().get_split_entries("test")
    }
    assert not trained_fingerprints & {
        entry.fingerprint for entry in load_dataset(trained_fingerprints).get_split_entries("test")
    }


def test_directory_symlink_is_followed_once(tmp_path):
    write_files(tmp_path, {"store/a.png": None, "set/labels/a.xml": format_voc()})
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    (tmp_path / "set/labels/again").symlink_to(tmp_path / "set")
    assert get_class_names_by_path(read_labels(tmp_path / "set")) == {"images/a.png": ["crack"]}


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": format_voc(extra_xml="<difficult>1</difficult>")},
        {"l.json": format_coco(iscrowd=1)},
    ],
)
def test_difficult_and_crowd_boxes_are_ignored_and_masked(tmp_path, files):
    image = np.zeros((100, 200, 3), np.uint8)
    image[20:40, 10:50] = 255
    annotation_index = write_and_read_labels(tmp_path, {"a.png": encode_png(image)} | files)
    dataset = ImageDataset(
        annotation_index, create_model_spec(annotation_index, "rail", None, False)
    )
    (sample,) = dataset.iter_split_samples("train", 0)
    assert (len(sample.boxes), len(sample.ignored_regions), sample.image.max()) == (0, 1, 255)
    assert next(dataset.iter_training_samples(0, 0)).image.max() < 100


def test_coco_with_stored_size_accepts_boxes_in_displayed_frame(tmp_path):
    tag = "ffe10022 457869660000 4d4d002a00000008 0001 011200030000000100060000 00000000"
    jpeg = cv2.imencode(".jpg", np.zeros((100, 200), np.uint8))[1].tobytes()
    files = {
        "a.jpg": jpeg[:2] + bytes.fromhex(tag) + jpeg[2:],
        "l.json": format_coco((9, 150, 20, 20)),
    }
    (entry,) = write_and_read_labels(tmp_path, files).entries.values()
    assert (entry.size, entry.labels[0].corners) == ((100, 200), (9, 150, 29, 170))


@pytest.mark.parametrize("folded", [False, True])
def test_downscaling_preserves_dark_traces_on_light_background(tmp_path, folded):
    image = np.full((560, 1800, 3), 250, np.uint8)
    image[200:300, [601, 653]] = 0
    annotation_index = write_and_read_labels(
        tmp_path, {"a.png": encode_png(image), "a.xml": format_voc(box=[590, 190, 660, 310])}
    )
    (entry,) = annotation_index.entries.values()
    resized = (
        load_sample(entry, create_model_spec(annotation_index, "rail", (320, 128), folded))
        .image[..., 0]
        .astype(int)
    )
    echo_columns = (abs(resized - np.median(resized)) > 100).any(0)
    assert np.count_nonzero(np.diff(echo_columns)) == 4


@pytest.mark.parametrize("pair", [("核伤", "裂纹"), ("скол", "спай")])
def test_contact_sheet_renders_non_latin_names_distinctly(tmp_path, pair):
    if not can_draw_text("".join(pair)):
        pytest.skip("no installed font covers these names")
    sheets = [
        render_contact_sheet(
            write_and_read_labels(tmp_path, {"a.png": None, "a.xml": format_voc(name)})
        ).tobytes()
        for name in (*pair, "?" * len(pair[0]))
    ]
    assert len(set(sheets)) == 3


STEMS = [f"{number:06}" for number in range(10)]
PREDEFINED_SPLIT = {"train": STEMS[:7], "val": STEMS[7:9], "test": STEMS[9:]}


@pytest.mark.parametrize(
    "files",
    [
        create_labelled_files(
            [
                f"{subset.title()}2017/{stem}"
                for subset in PREDEFINED_SPLIT
                for stem in PREDEFINED_SPLIT[subset]
            ]
        ),
        create_labelled_files(
            [f"{subset}/{stem}" for subset in PREDEFINED_SPLIT for stem in PREDEFINED_SPLIT[subset]]
        )
        | create_labelled_files([f"raw/{stem}" for stem in STEMS]),
        create_labelled_files(STEMS)
        | {"ImageSets/Segmentation/val.txt": "\n".join(STEMS)}
        | {
            f"ImageSets/Main/{subset}.txt": "\n".join(stems)
            for subset, stems in PREDEFINED_SPLIT.items()
        }
        | {"ImageSets/Main/trainval.txt": "\n".join(STEMS[:9])},
        create_labelled_files(
            [
                f"{subset[::-1]}/images/{stem}"
                for subset in PREDEFINED_SPLIT
                for stem in PREDEFINED_SPLIT[subset]
            ]
        )
        | {
            "d.yaml": "names: [crack]\n"
            + "\n".join(f"{subset}: D:\\x\\{subset[::-1]}\\images" for subset in PREDEFINED_SPLIT)
        },
    ],
)
def test_predefined_split_is_preserved(tmp_path, files):
    subsets = split_dataset(write_and_read_labels(tmp_path, files)).subsets
    assert [[entry.path.stem for entry in subset] for subset in subsets.values()] == list(
        PREDEFINED_SPLIT.values()
    )


@pytest.mark.parametrize("name", ["{0}_{1}", "{0:.2}{1}", "{0}/{1}"])
def test_files_named_by_class_put_every_class_in_every_split(tmp_path, name):
    class_names = ("crazing", "inclusion", "patches", "rolled-in", "scratches", "void")
    stems = {
        name.format(class_name, number): class_name
        for class_name in class_names
        for number in range(10)
    }
    for subset in split_dataset(
        write_and_read_labels(tmp_path, create_labelled_files(stems, stems.get))
    ).subsets.values():
        assert {name for entry in subset for name in entry.class_names} == set(class_names)


@pytest.mark.parametrize(
    "name", ["run{0}/scan_{1}", "line{0} ({1})", "{1}/run{0}_{1}", "0a1b2c{0}{1}-run{0}_{1}_left"]
)
def test_split_keeps_recordings_intact_and_stratifies_rare_class(tmp_path, name):
    runs = {name.format(run, number): run for run in range(8) for number in range(4)}
    annotation_index = write_and_read_labels(
        tmp_path, create_labelled_files(runs, lambda stem: "rare" if runs[stem] < 3 else "crack")
    )
    subsets = [
        {runs[entry.path.relative_to(tmp_path).as_posix().removesuffix(".png")] for entry in subset}
        for subset in split_dataset(annotation_index).subsets.values()
    ]
    assert sum(map(len, subsets)) == 8
    assert all(min(subset) < 3 <= max(subset) for subset in subsets)


VALID_LABEL_FILES = {
    "a.xml": format_voc(),
    "l.xml": format_cvat('polygon points="10,20;50,30;20,40"'),
    "l.json": format_coco(),
    "s.json": format_label_studio(x=5, y=20, width=20, height=20, rectanglelabels=["crack"]),
    "a.json": format_labelme([[30, 30], [30, 40]], "circle"),
    "a.txt": f"0 {YOLO_BOX}",
}


@given(
    st.sampled_from(sorted(VALID_LABEL_FILES)),
    st.integers(0, 300),
    st.integers(0, 4),
    st.sampled_from(["", "0", "-", "null", "[]", "nan", "1e999", '"', "<", " "]),
)
def test_corrupt_label_file_never_gives_out_of_bounds_boxes(
    tmp_path_factory, name, offset, length, replacement
):
    text, offset = VALID_LABEL_FILES[name], offset % len(VALID_LABEL_FILES[name])
    files = {
        "a.png": None,
        "b.png": None,
        "b.xml": format_voc(),
        name: text[:offset] + replacement + text[offset + length :],
    }
    for entry in write_and_read_labels(tmp_path_factory.mktemp("set"), files).entries.values():
        for left, top, right, bottom in (label.corners for label in entry.labels):
            assert 0 <= left < right <= 200
            assert 0 <= top < bottom <= 100


EXPECTED_SUMMARIES = {
    "given_split": {"split": {"train": 14, "validation": 3, "test": 3}},
    "run_folders": {"split_by": "6 recordings, each kept whole"},
    "windows_names": {"split_by": "5 recordings, each kept whole"},
    "two_name_lists": {"classes": {"crack": 2}},
    "sound_folder": {"images": 4, "images_without_boxes": 3},
    "mixed_voc_yolo": {"boxes": 2},
    "voc_rotated_box": {"boxes": 5},
    **{name: {"boxes_ignored": 1} for name in ("difficult", "coco_crowd")},
    **{name: {"boxes": 1} for name in ("polygon", "labelme", "cvat", "labelstudio_json")},
    **{name: {"boxes": 1} for name in ("coco_all_and_parts", "gbk_declared", "exif_labelstudio")},
}


@pytest.mark.parametrize("name", EXPECTED_SUMMARIES)
def test_shared_dataset_summary(shared_data, name):
    summary = json.loads(run_cli("dataset", shared_data / "labels/tricky" / name, "--json").stdout)
    assert EXPECTED_SUMMARIES[name].items() <= summary.items()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("voc_rotated_box", (48.4, 20.7, 71.6, 39.3)), ("exif_labelstudio", (40, 10, 56, 30))],
)
def test_shared_dataset_box(shared_data, name, expected):
    entry, *_ = read_labels(shared_data / "labels/tricky" / name).entries.values()
    assert entry.labels[0].corners == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("coco_resized", "size"),
        ("png16_12bit", "bit depth"),
        ("tiff_float", "bit depth"),
        ("gbk_bare", "encoding"),
        ("gbk_classes", "encoding"),
    ],
)
def test_shared_dataset_error(shared_data, name, expected):
    assert (
        expected in read_labels(shared_data / "labels/tricky" / name).errors[0].partition(": ")[2]
    )
