import copy

import pytest
import torch

from edgeattn.evaluation.datasets import load_dataset
from edgeattn.models.load import load_model
from edgeattn.training.batches import Batches, ImageCache
from edgeattn.training.learner import FINAL_RATE, Learner, rate_factor
from edgeattn.training.workers import Worker


@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16])
def test_a_run_continues_in_any_precision(config, shapes, monkeypatch, half):
    monkeypatch.setattr(Worker, "half_type", lambda _: half)
    torch.manual_seed(0)
    batch = next(Batches(load_dataset(shapes).samples, ImageCache((32, 32)), 2, 0, False).epoch(0, mosaic=False))
    before, after = (
        Learner(load_model(config=config, classes=3).model, Worker(torch.device("cpu")), 0.01, amp)
        for amp in (False, True)
    )
    for step in range(6):
        before.step(*batch, step, 100)
    after.restore(copy.deepcopy(before.state()))
    assert after.step(*batch, 6, 100).tolist() == pytest.approx(before.step(*batch, 6, 100).tolist(), rel=0.15)

    weights = after.model.model[0].conv.weight.clone()
    for step in range(7, 17):  # FP16 skips steps until the loss scale settles.
        after.step(*batch, step, 100)
    assert after.is_finite() and after.scaler.is_enabled() == (half == torch.float16)
    assert not torch.equal(weights, after.model.model[0].conv.weight)


def test_the_rate_warms_up_and_then_falls():
    factors = [rate_factor(step, 200) for step in range(200)]
    assert factors[:10] == sorted(factors[:10]) and factors[9:] == sorted(factors[9:], reverse=True)
    assert (factors[0], factors[9], factors[-1]) == pytest.approx((0.1, 1, FINAL_RATE), abs=0.01)
