from pathlib import Path

import pytest

import edgeattn
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.evaluate import evaluate
from edgeattn.models.load import load_model
from edgeattn.training.batches import ImageCache
from edgeattn.training.validation import validate

DEMO = Path(edgeattn.__file__).parent / "assets/demo"


def test_the_demo_model_is_small_and_is_its_config():
    shipped, built = load_model(DEMO / "bccd.safetensors"), load_model(config=DEMO / "bccd.yaml")
    assert (DEMO / "bccd.safetensors").stat().st_size <= 5e6
    assert (sorted(shipped.model.attention_blocks().values()), shipped.license) == (["CBAM", "PSA_EMA"], "Apache-2.0")
    shapes = [{key: value.shape for key, value in each.model.state_dict().items()} for each in (shipped, built)]
    assert shapes[0] == shapes[1]


@pytest.fixture
def exported(cli, tmp_path):
    assert cli("export", "--weights", DEMO / "bccd.safetensors", "-o", tmp_path / "demo.onnx").code == 0
    return tmp_path / "demo.onnx"


@pytest.mark.slow
def test_validation_in_training_agrees_with_eval_of_the_export(exported):
    shipped, labels = load_model(DEMO / "bccd.safetensors"), load_dataset(DEMO / "images")
    in_training = validate(shipped.model, labels, ImageCache((shipped.imgsz,) * 2), batch=3)
    assert in_training.ap50 > 0.7
    assert evaluate(exported, labels, "cpu").ap == pytest.approx(in_training.ap, abs=0.001)


@pytest.mark.slow
def test_the_demo_model_on_the_whole_test_split(data, exported):
    assert evaluate(exported, load_dataset(data / "bccd", "test"), "cpu").ap50 >= 0.8
