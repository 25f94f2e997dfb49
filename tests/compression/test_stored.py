"""The models and reports that a released `prune` and `compress` gave, once pickled, open whole."""

import pickle

import pytest
import torch

import headwise as hw
from tests.checkpoints.test_pickles import assert_holds, stored
from tests.checkpoints.uses import TEXTS


@pytest.mark.parametrize("name", ["pruned", "float32", "int8"])
@torch.no_grad()
def test_a_model_and_its_report(name):
    first = stored("compressed")
    assert first["compress"] is hw.compress
    for found in (first[name], pickle.loads(pickle.dumps(first[name]))):
        model, report, logits = found["model"], found["report"], found["logits"]
        assert (model(**TEXTS).logits - logits).norm() < (0.05 if name == "int8" else 1e-5) * logits.norm()
        assert len(hw.list_heads(model)) == report.heads.after
        assert_holds(report.to_dict(), found["values"])
        assert str(report) == found["text"] and report.plot().axes[0].lines
