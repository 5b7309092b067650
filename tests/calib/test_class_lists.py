"""Class indices in YOLO labels, for class lists with blank lines, gaps and duplicates."""

import pytest

from tests.support.label_writers import read_dataset


def read_indices(directory, class_files, indices):
    """Read one image per class index, so that the indices are in separate label files."""
    files = {f"{index}.txt": f"{index} .5 .5 .2 .2" for index in indices}
    return read_dataset(directory, class_files | files | {f"{i}.png": None for i in indices})


def get_names(annotation_index):
    assert annotation_index.errors == []
    return [name for entry in annotation_index.entries.values() for name in entry.class_names]


@pytest.mark.parametrize("file_name", ["classes.txt", "obj.names", "labels.txt"])
@pytest.mark.parametrize(
    ("text", "indices", "expected", "is_line_skipped"),
    [
        ("crack\nvoid\n\n \n", [0, 1], ["crack", "void"], False),
        ("crack\r\r\nvoid\r\r\nweld", [2], ["weld"], False),
        ("crack\n\nvoid\nweld", [0], ["crack"], False),
        ("crack\n\nvoid\nweld", [0, 2, 3], ["crack", "void", "weld"], False),
        ("\ncrack\nvoid", [1, 2], ["crack", "void"], False),
        ("__ignore__\n_background_\ncrack\nvoid", [2, 3], ["crack", "void"], False),
        ("\ncrack\nvoid", [0, 1], ["crack", "void"], True),
        ("\ncrack\n\nvoid", [0, 2], ["crack", "void"], True),
        ("crack\n\nvoid\nweld", [1, 2], ["void", "weld"], True),
        ("# rail flaws\ncrack\nvoid", [0, 1], ["crack", "void"], True),
    ],
)
def test_used_indices_determine_numbering(
    tmp_path, file_name, text, indices, expected, is_line_skipped
):
    annotation_index = read_indices(tmp_path, {file_name: text}, indices)
    assert get_names(annotation_index) == expected
    assert any("is skipped" in warning for warning in annotation_index.warnings) == is_line_skipped


@pytest.mark.parametrize(
    ("files", "indices", "expected"),
    [
        ({"d.yaml": "names: {2: weld, 0: crack}"}, [0, 2], ["crack", "weld"]),
        ({"d.yaml": "nc: 3\nnames: [crack, '', weld]"}, [2], ["weld"]),
        ({"d.yaml": "names: [a, b, c]", "classes.txt": "a\n\nb\nc"}, [2], ["c"]),
        ({"d.yaml": "names: [a, x, b, c]", "classes.txt": "a\n\nb\nc"}, [2], ["b"]),
    ],
)
def test_yaml_indices_are_explicit(tmp_path, files, indices, expected):
    assert get_names(read_indices(tmp_path, files, indices)) == expected


@pytest.mark.parametrize(
    ("file_name", "text", "indices", "expected"),
    [
        ("classes.txt", "crack\n\nvoid\nweld", [0, 2], "2 is 'void' if it has, and 'weld' if not"),
        ("classes.txt", "\ncrack\nvoid", [1], "classes.txt: line 1 is blank, and tools disagree"),
        ("labels.txt", "_background_\ncrack\nvoid", [1], "line 1 is '_background_', and tools"),
        ("classes.txt", "crack\n\nvoid", [1, 2], "1.txt: line 1: column 1 (class) is 1"),
        ("obj.names", "crack\nvoid\n\ncrack", [1], "line 4: class name is 'crack'; expected a un"),
        ("d.yaml", "names:\n- crack\n- crack", [1], "line 3: class name is 'crack'"),
        ("d.yaml", "names:\n  0: crack\n  0: void", [0], "line 3: names key is '0'"),
        ("d.yaml", "names: {crack: 0}", [0], "line 1: names key is 'crack'"),
        ("d.yaml", "names: [crack]\nnames: [void]", [0], "line 2: names is defined twice"),
        ("d.yaml", "names:\n- 0: crack", [0], "line 2: names[0] is a mapping"),
        ("d.yaml", "names: {0: crack, 2: weld}", [1], "is 1; expected the index of a named class"),
        ("d.yaml", "nc: 3\nnames: [crack void, weld]", [1], "nc is '3'; expected 2"),
    ],
)
def test_ambiguous_numbering_is_an_error(tmp_path, file_name, text, indices, expected):
    assert expected in read_indices(tmp_path, {file_name: text}, indices).errors[0]
