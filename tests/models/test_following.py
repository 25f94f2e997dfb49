"""The structure that one pass shows of a module that no adapter knows."""

import pytest
import torch
from torch import nn

import headwise as hw
from headwise.models.following.findings import Expert, unrecognised_weights
from headwise.models.following.follow import cuttable
from headwise.models.following.norms import measured_norm
from headwise.models.heads import structure_of
from headwise.models.structure import Site
from headwise.running.following import followed
from headwise.running.inputs import checked_batches
from tests import own_models as own
from tests.own_models import own_batch, own_model

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:.*nested_tensor")]


def found(model, batch):
    findings, call = followed(model, next(checked_batches([batch])))
    findings = cuttable(model, findings, call)
    return structure_of(model, findings), findings


def normed(norm, x):
    if norm is None:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.centred else x
    return (x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight + norm.bias).float()


@pytest.mark.parametrize(
    ("name", "count"),
    [(name, {"shared": 1, "experts": 6}.get(name, 2)) for name in own.BUILDERS],
)
def test_every_feed_forward_sublayer_is_found_and_the_model_is_left_alone(name, count):
    model = own_model(name)
    before = {module: set(vars(module)) for module in model.modules()}
    structure, findings = found(model, own_batch(name))
    assert [group.count for group in structure.feed_forwards] == [own.UNITS] * count
    assert all(isinstance(group, Expert) == (name == "experts") for group in structure.feed_forwards)
    assert list(unrecognised_weights(structure, findings)) == [
        f"stack.{layer}.think.router.weight" for layer in range(2 * (name == "experts"))
    ]
    assert {module: set(vars(module)) for module in model.modules()} == before


@pytest.mark.parametrize("name", ["gpt", "llama", "translator"])
def test_a_block_can_be_computed_from_its_description(name):
    block = found(own_model(name), own_batch(name))[0].blocks[0]
    x = start = torch.randn(2, 5, own.WIDTH)
    for group in block.sublayers:
        read = normed(group.norm_before, x)
        if isinstance(group, Site):
            given = group.module(read, mask=None if name == "translator" else own.CAUSAL)
        else:
            parts = {role: nn.functional.linear(read, each.weight, each.bias) for role, each in group.inputs.items()}
            units = group.activation(parts["gate"]) * parts["up"] if "gate" in parts else group.activation(parts["up"])
            given = group.output.module(units)
        x = normed(group.norm_after, x + given)
    torch.testing.assert_close(x, block.module(start), atol=1e-4, rtol=1e-4)


def test_the_norms_and_scales_around_other_sublayers():
    model = own_model("scaled")
    site, dense = found(model, own_batch("scaled"))[0].blocks[1].sublayers
    block = model.stack[1]
    assert (site.norm_before.module, site.norm_output.module, dense.norm_before.module) == (
        block.one,
        block.three,
        block.two,
    )
    assert torch.equal(site.output_scale.float(), block.gamma)
    assert dense.output_scale == 0.5
    model = own_model("parallel")
    sublayers = found(model, own_batch("parallel"))[0].blocks[0].sublayers
    assert [group.norm_before.module for group in sublayers] == [model.stack[0].one] * 2
    assert torch.equal(sublayers[1].inputs["up"].weight, model.stack[0].think.both.weight[: own.UNITS])


class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(own.WIDTH, 8)), nn.Parameter(torch.randn(8, own.WIDTH))

    def forward(self, x):
        return (x @ self.up).relu() @ self.down


@pytest.mark.parametrize("mlp", [own.FixedSplit, own.NormedUnits, Raw])
def test_a_sublayer_that_cannot_be_cut_is_named_and_others_are_still_found(mlp):
    model = own_model("gpt")
    model.stack[1].think = mlp()
    structure, findings = found(model, own_batch("gpt"))
    assert [group.path for group in structure.feed_forwards] == ["stack.0.think"]
    matrices = [name for name, each in model.stack[1].think.named_parameters("stack.1.think") if each.ndim == 2]
    assert list(unrecognised_weights(structure, findings)) == matrices


def test_weights_between_the_layers_count_and_those_around_them_do_not():
    model = own_model("loose")
    model.thinks[1] = own.FixedSplit()
    assert list(unrecognised_weights(*found(model, own_batch("loose")))) == [
        "thinks.1.both.weight",
        "thinks.1.back.weight",
    ]


def test_tied_feed_forward_weights_stay_whole():
    model = own_model("gpt")
    model.stack[1].think[0].weight = model.stack[0].think[0].weight
    assert not found(model, own_batch("gpt"))[0].feed_forwards


@pytest.mark.parametrize(
    ("module", "kind", "eps"),
    [
        (nn.LayerNorm(own.WIDTH, eps=1e-3), "layer", 1e-3),
        (nn.LayerNorm(own.WIDTH, elementwise_affine=False), "layer", 1e-5),
        (own.RootMeanSquare(), "rms", 1e-4),
        (nn.Tanh(), None, None),
        (nn.Softmax(-1), None, None),
        (nn.Identity(), None, None),
        (nn.BatchNorm1d(4).eval(), None, None),
        (nn.Linear(own.WIDTH, own.WIDTH), None, None),
    ],
)
def test_a_norm_is_known_by_its_values(module, kind, eps):
    norm = measured_norm(module, torch.zeros(1, own.WIDTH))
    assert ((norm.kind, norm.eps) if norm else (None, None)) == (kind, eps and pytest.approx(eps, rel=1e-2))


@pytest.mark.parametrize(
    ("name", "entry"), [("gpt", "0"), ("nano", "0"), ("llama", "0"), ("translator", "tgt"), ("torch", "tgt")]
)
def test_a_language_model_is_known_by_what_it_maps(name, entry):
    findings = found(own_model(name), own_batch(name))[1]
    assert (findings.vocabulary, findings.takes_targets) == ((entry, True, None, True), name == "nano")


def test_a_model_that_sees_later_tokens_or_has_other_labels_predicts_no_next_token():
    class Ahead(own.Block):
        def forward(self, x):
            return x + self.mix(x, mask=hw.masks.window(1, 1))

    ids = own_batch("gpt")
    assert not found(own_model(lambda: own.Gpt(Ahead)), ids)[1].vocabulary.predicts_next
    assert not found(own_model("gpt"), (ids, ids.sort().values))[1].vocabulary.predicts_next
    assert found(own_model("gpt"), (ids[:, :-1], ids[:, 1:]))[1].vocabulary.predicts_next
