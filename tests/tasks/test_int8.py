"""Calibration weighs masks, keypoints and angles, and its gate compares them."""

from dataclasses import replace

import numpy as np
import pytest

from edgeattn.calibration import agreement
from edgeattn.calibration.sampling import samples
from edgeattn.graph.answers import Answerer
from edgeattn.graph.editing import name_of, operand, values_by_name
from edgeattn.graph.photos import sample_canvases
from edgeattn.graph.reading import read_network
from tests.support.exports import ultralytics_export

FAULTS = {
    "coefficients": ("segment", lambda answer: replace(answer, extra=answer.extra[:, ::-1])),
    "prototypes": ("segment26", lambda answer: replace(answer, prototypes=answer.prototypes[:, ::-1])),
    "keypoints": ("pose", lambda answer: replace(answer, extra=answer.extra + np.tile([5, 0, 0], 4))),
    "angles": ("obb26", lambda answer: replace(answer, extra=answer.extra + 1.2)),
}


@pytest.mark.parametrize(("name", "spoil"), FAULTS.values(), ids=FAULTS)
def test_the_gate_refuses_a_model_whose_boxes_and_scores_are_right(tmp_path, monkeypatch, name, spoil):
    network = read_network(ultralytics_export(name, tmp_path))
    reference = agreement.Reference(network, sample_canvases(None, network.info.size_hw)[:2])
    assert reference.compare(network).fault is None
    monkeypatch.setattr(agreement, "Answerer", lambda network: lambda given: map(spoil, Answerer(network)(given)))
    found = reference.compare(network)
    assert (found.kept, found.added) == (1, 0) and found.fault.startswith(f"changes the {found.aspect}s")


@pytest.mark.parametrize("name", ["segment26", "pose", "obb"])
def test_gradients_reach_every_layer_that_only_the_shapes_depend_on(tmp_path, name):
    network = read_network(ultralytics_export(name, tmp_path))
    convs = {
        node for node in network.trunk.graph if "/cv4" in node.name or "/proto/" in node.name or "_cv4" in node.name
    }
    readers = {name_of(operand(node)): [node.name] for node in convs if node.op_type == "Conv"}
    assert len(readers) > 6 and readers.keys() <= values_by_name(network.trunk).keys()
    drawn, _ = next(samples(network, readers, sample_canvases(None, network.info.size_hw), 256))
    assert all(sample.squared_gradients.sum() > 0 for sample in drawn)
