"""Feed-forward modules that the user wrote are packed whole, where their code shows that this is right."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import headwise as hw
from tests import own_models as own
from tests.generation.helpers import seeded
from tests.own_models import logits_of, own_batch, own_model

IDS = own_batch("gpt")
SHARPNESS = 1.0


def with_mlp(mlp):
    return own_model(lambda: own.Gpt(lambda: own.Block(mlp)))


def is_packed_whole(model):
    return ("stack.0.think", "packed") in [part[:2] for part in hw.explain_model(model)]


def assert_as_stock(model):
    torch.testing.assert_close(
        logits_of(model, IDS), logits_of(hw.unpatch(copy.deepcopy(model)), IDS), atol=1e-4, rtol=1e-4
    )


class Functional(own.ByFormula):
    def __init__(self):
        super().__init__()
        self.how = "tanh"

    def forward(self, x):
        return self.c_proj(functional.dropout(functional.gelu(self.c_fc(x), approximate=self.how), 0.5, self.training))


class Branching(own.ByFormula):
    def forward(self, x):
        return self.c_proj(self.c_fc(x).relu()) if x.shape[1] < 4 else self.c_proj(self.c_fc(x).tanh())


class Remembering(own.ByFormula):
    def forward(self, x):
        self.units = self.c_fc(x).relu()
        return self.c_proj(self.units)


class ByGlobal(own.ByFormula):
    def forward(self, x):
        return self.c_proj(functional.dropout(self.c_fc(x).relu(), SHARPNESS - 1))


class AlwaysDropping(own.ByFormula):
    def forward(self, x):
        return self.c_proj(functional.dropout(self.c_fc(x).relu(), 0.5))


class Residual(own.ByFormula):
    def forward(self, x):
        return x + self.c_proj(self.c_fc(x).relu())


@pytest.mark.parametrize("mlp", [own.sequential, own.Swiglu, own.FusedGeglu, Functional])
def test_it_is_packed_whole(mlp):
    model, expected = hw.accelerate(with_mlp(mlp)), logits_of(with_mlp(mlp), IDS)
    assert_as_stock(model)
    assert is_packed_whole(model)
    rounded = hw.accelerate(model, precision="int8", batches=[IDS])
    for twin in (rounded, pickle.loads(pickle.dumps(rounded))):
        assert 0 < (logits_of(twin, IDS) - expected).norm() < 0.05 * expected.norm()
        assert torch.equal(logits_of(twin, IDS), logits_of(rounded, IDS))
        assert is_packed_whole(twin)


@pytest.mark.parametrize("mlp", [own.ByFormula, own.NormedUnits, Branching, Remembering, ByGlobal, Residual])
def test_any_other_code_runs_around_packed_projections(mlp):
    model = hw.accelerate(with_mlp(mlp))
    assert_as_stock(model)
    assert ("stack.0.think.c_fc", "packed") in [part[:2] for part in hw.explain_model(model)]


def test_dropout_that_stays_on_in_eval_mode_still_drops():
    stock, model = with_mlp(AlwaysDropping), hw.accelerate(with_mlp(AlwaysDropping))
    torch.testing.assert_close(*(seeded(logits_of, each, IDS)[0] for each in (model, stock)), atol=1e-4, rtol=1e-4)


def test_a_change_to_its_settings_its_code_or_its_parts_is_seen(monkeypatch):
    model = hw.accelerate(with_mlp(Functional))
    mlp = model.stack[0].think
    for change in (
        lambda: setattr(mlp, "how", "none"),
        lambda: mlp.c_fc.weight.data.mul_(2),
        lambda: monkeypatch.setattr(functional, "gelu", lambda x, approximate: x.sin()),
        lambda: monkeypatch.setattr(Functional, "forward", Branching.forward),
        lambda: setattr(mlp, "c_proj", nn.Sequential(mlp.c_proj, nn.Tanh())),
    ):
        before = logits_of(model, IDS)
        change()
        assert not torch.equal(logits_of(model, IDS), before)
        assert_as_stock(model)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False}])
@pytest.mark.parametrize("keep_float", [True, False])
def test_onnx_export_does_not_drop_the_rounding_unasked(options, keep_float, tmp_path):
    model = hw.accelerate(own_model("gpt"), precision="int8", keep_float=keep_float)
    with pytest.raises(Exception, match="would write this rounded model in floats"):
        torch.onnx.export(model, (IDS,), tmp_path / "m.onnx", **options)
    assert not (tmp_path / "m.onnx").exists()
    if keep_float and options["dynamo"]:
        torch.onnx.export(hw.accelerate(model), (IDS,), tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx").exists()
