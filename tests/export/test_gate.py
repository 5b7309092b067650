import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper

from calib.datasets.dataset import SimulatedDataset
from edge.bundle.archive import unpack_bundle
from edge.core.boxes import Boxes
from edge.core.errors import InputError
from export import bundle_builder
from export.bundle_builder import build_bundle
from export.config import ExportConfig
from export.evaluation.pod_curve import fit_pod_curve
from export.evaluation.scoring import DetectionScores, Rates
from export.gate_data import prepare_labelled
from export.graphs.calibration import calibrate_ranges
from export.pipeline import open_model
from testkit.cli_runner import run_cli

CONFIG = ExportConfig(name="trial", max_images=160, threshold=0.8)


@pytest.fixture(scope="module")
def source():
    return open_model("rail", None)[0]


class TransformedDataset(SimulatedDataset):
    def __init__(self, splits, transform):
        super().__init__("rail")
        self._splits, self._transform = splits, transform

    def iter_split_samples(self, name, seed):
        samples = super().iter_split_samples(name, seed)
        return map(self._transform, samples) if name in self._splits else samples


def export_manifest(source, dataset=None, report=id):
    data = prepare_labelled(source, dataset or SimulatedDataset("rail"), None, CONFIG)
    return unpack_bundle(build_bundle(source, data, CONFIG, report).content, "trial").manifest


def test_calibration_on_blank_images_fails_the_gate(source):
    manifest = export_manifest(source, TransformedDataset({"calibration"}, clear_image))
    assert [graph.name for graph in manifest.graphs] == ["cpu-fp32", "tensorrt-fp16"]
    assert all("recall falls" in cause for cause in manifest.left_out.values())


def test_sensitive_layer_is_kept_in_float(source, monkeypatch):
    def calibrate_coarsely(graph, images):
        ranges = calibrate_ranges(graph, images)
        convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
        return ranges | {convolutions[1].input[0]: (0, 3000)}

    monkeypatch.setattr(bundle_builder, "calibrate_ranges", calibrate_coarsely)
    graph = {graph.name: graph for graph in export_manifest(source).graphs}["tensorrt-int8"]
    assert graph.float_layers[0].startswith("/body/stages.0/stages.0.0")
    assert next(iter(graph.layer_sensitivity)) == graph.float_layers[0]


def test_gate_rejects_swapped_colours_and_shifted_boxes(source):
    swapped, shifted = copy.deepcopy(source.graph), copy.deepcopy(source.graph)
    first_convolution = next(node for node in swapped.graph.node if node.op_type == "Conv")
    weight = next(
        tensor for tensor in swapped.graph.initializer if tensor.name == first_convolution.input[1]
    )
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight)[:, ::-1].copy(), weight.name)
    )
    shifted.graph.node[-1].output[0] = "true"
    shifted.graph.initializer.append(
        numpy_helper.from_array(np.float32([3, 0, 3, 0, 0, 0]), "shift")
    )
    shifted.graph.node.append(helper.make_node("Add", ["true", "shift"], ["candidates"]))
    for graph, cause in ((swapped, "recall falls"), (shifted, "boxes move")):
        with pytest.raises(InputError, match=f"does not match the model.*{cause}"):
            export_manifest(replace(source, graph=graph))


def replace_boxes(sample, **changes):
    return replace(sample, boxes=replace(sample.boxes, **changes))


def swap_colours(sample):
    return replace(sample, image=sample.image[..., ::-1].copy())


def shift_boxes(sample):
    return replace_boxes(sample, corners=sample.boxes.corners + np.array([12, 0, 12, 0]))


def rotate_labels(sample):
    label = sample.boxes.label
    return replace_boxes(sample, label=np.where(label < 14, (label + 3) % 14, label))


def clear_image(sample):
    return replace(sample, image=0 * sample.image)


@pytest.mark.parametrize(
    ("splits", "transform", "cause"),
    [
        ({"test", "calibration"}, swap_colours, "the colour order"),
        ({"test", "calibration"}, shift_boxes, "the boxes lie -12 px right of the labels"),
        ({"test", "calibration"}, rotate_labels, ".* is classified as .* check the class order"),
        ({"test"}, clear_image, "recall is .* on the training split; add images"),
        ({"test", "calibration"}, clear_image, "recall is only 0% on the training split too"),
    ],
)
def test_low_recall_error_names_the_likely_cause(source, splits, transform, cause):
    with pytest.raises(InputError, match=f"under --min-recall.*Likely cause: {cause}"):
        export_manifest(source, TransformedDataset(splits, transform))


def test_class_with_zero_recall_fails_despite_high_overall_recall(source):
    def shift_broken_rail_boxes(sample):
        offsets = (sample.boxes.label == 13)[:, None] * np.array([60, 0, 60, 0])
        return replace_boxes(sample, corners=sample.boxes.corners + offsets)

    with pytest.raises(
        InputError, match=r"the model finds 0 of \d+ broken_rail, below the per-class"
    ):
        export_manifest(source, TransformedDataset({"test"}, shift_broken_rail_boxes))


def test_detection_in_ignored_region_is_not_scored():
    dataset = SimulatedDataset("wheel")
    truth, ignored_regions = (
        Boxes.from_ground_truth([[0, 0, 10, 10]], [0]),
        np.array([[0.0, 0, 60, 20]]),
    )
    sample = replace(next(dataset.iter_split_samples("test", 0)), boxes=truth, strength=np.ones(1))
    detections = Boxes.from_ground_truth(
        [[0, 0, 10, 10], [30, 5, 40, 15], [70, 5, 80, 15]], [0, 0, 0]
    )
    assert DetectionScores([sample], [detections], dataset.spec).count_false_alarms(0.5) == 2
    scores = DetectionScores(
        [replace(sample, ignored_regions=ignored_regions)], [detections], dataset.spec
    )
    assert (scores.count_false_alarms(0.5), scores.compute_rates(0.5).recall) == (1, 1)


def test_metrics_match_a_worked_example():
    dataset = SimulatedDataset("wheel")
    sample = next(dataset.iter_split_samples("test", 0))
    truth = Boxes.from_ground_truth([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], [0, 0, 1])
    detections = Boxes(
        np.array([[0, 0, 10, 10], [40, 0, 50, 10], [1, 0, 10, 10], [20, 0, 30, 10]], float),
        np.array([0.9, 0.8, 0.7, 0.1]),
        np.zeros(4, int),
    )
    scores = DetectionScores(
        [replace(sample, boxes=truth, strength=np.ones(3))], [detections], dataset.spec
    )
    assert scores.compute_rates(0.5) == Rates(flaws=3, precision=0.3333, recall=0.3333, f1=0.3333)
    assert scores.compute_rates(0.5, slice(2, 3)) == Rates(0, None, None, None)
    assert scores.compute_confusion_matrix(0.5)[[0, 1, 0, 4], [0, 0, 4, 0]].tolist() == [1, 1, 1, 1]
    assert scores.mean_average_precision[0] == pytest.approx((1 + 0.5) / 2 / 2, abs=0.005)


def test_pod_fit_recovers_a90_of_a_logistic_curve():
    rng = np.random.default_rng(0)
    strength = rng.uniform(0, 12, 5000)
    curve = fit_pod_curve(
        strength, rng.random(5000) < 1 / (1 + np.exp(5 - strength)), logarithmic=False
    )
    assert curve.find_strength_at_probability(curve.probability) == pytest.approx(
        5 + np.log(9), abs=0.15
    )
    assert (
        0.05
        < curve.find_strength_at_probability(curve.lower_bound)
        - curve.find_strength_at_probability(curve.probability)
        < 0.3
    )


def test_evaluate_writes_json_and_html(tmp_path):
    metrics = json.loads(
        run_cli(
            "evaluate", "rail", "--pictures", 400, "--json", "--html", tmp_path / "page.html"
        ).stdout
    )
    assert metrics["map50"] > metrics["map50_95"] > 0.4
    assert metrics["false_alarm_rate"] < metrics["plain_gate"]["false_alarm_rate"]
    assert metrics["detection_curve"]["a90_95"] > metrics["detection_curve"]["a90"] > 1
    assert (tmp_path / "page.html").read_text().count("data:image/png") > 2
