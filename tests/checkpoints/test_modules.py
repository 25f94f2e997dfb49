"""`save` and `load(into=)` for a module of the user's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import headwise as hw
from headwise.checkpoints import modules
from headwise.models.heads import structure_of
from headwise.models.removal import keep_units
from tests import own_models as own
from tests.checkpoints.fixtures.make_modules import INPUTS, build
from tests.models.helpers import contents, edit_config
from tests.own_models import logits_of, own_batch, own_model
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*nested_tensor")

FIXTURES = Path(__file__).parent / "fixtures" / "format4"
IDS = own_batch("gpt")


def pruned(name="gpt"):
    model = own_model(name)
    return hw.remove_heads(model, [head for head in hw.list_heads(model) if head.index == 1 or head.layer == 1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = own_model("gpt")
    hw.compress(model, [own_batch("gpt", seed) for seed in range(4)], keep=0.4, progress=False, curves=False)
    hw.save(model, folder := tmp_path_factory.mktemp("own") / "small")
    return folder


def assert_refused(folder, model, message, error=ValueError, **options):
    def state():
        tables = ((vars(each), each._parameters, each._buffers, each._forward_pre_hooks) for each in model.modules())
        held = [(key, id(value)) for parts in tables for table in parts for key, value in table.items()]
        return held, list(map(type, model.modules())), [each.tolist() for each in model.state_dict().values()]

    before = state()
    with pytest.raises(error, match=message):
        hw.load(folder, into=model.train(model.training), **options)
    assert state() == before


@pytest.mark.parametrize("name", ["gpt", "shared", "torch", "loose"])
@pytest.mark.parametrize("precision", [None, "int8", "int4"])
def test_it_comes_back_to_the_bit(name, precision, tmp_path):
    model, batch = pruned(name), own_batch(name)
    if precision:
        hw.accelerate(model, precision=precision, batches=[batch])
    hw.save(model, tmp_path / "m")
    fresh = own_model(name, seed=1).train()
    for _ in range(2):  # the second time, it is cut and rounded already
        assert hw.load(tmp_path / "m", into=fresh) is fresh
        assert torch.equal(logits_of(fresh, batch), logits_of(model, batch))
    assert hw.list_heads(fresh) == hw.list_heads(model)
    assert len([*fresh.parameters()]) == len([*model.parameters()])  # ties hold
    assert {file.suffix for file in (tmp_path / "m").iterdir()} == {".json", ".safetensors"}


@pytest.mark.slow
def test_a_loaded_module_can_be_trained_cut_and_saved_again(saved, tmp_path):
    model = hw.load(saved, into=own.Gpt()).train()
    model(IDS).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    hw.remove_heads(hw.unpatch(model).eval(), hw.list_heads(model)[:1])
    hw.save(model, tmp_path / "m")
    assert torch.equal(logits_of(hw.load(tmp_path / "m", into=own.Gpt()), IDS), logits_of(model, IDS))


def test_dtypes_are_the_saved_ones_unless_asked(tmp_path):
    model = pruned().bfloat16()
    model.words.requires_grad_(False)
    hw.save(model, tmp_path / "m")
    assert torch.equal(logits_of(hw.load(tmp_path / "m", into=own.Gpt()), IDS), logits_of(model, IDS))
    rounded = hw.load(tmp_path / "m", into=own.Gpt(), precision="int8")
    assert "int8" in {part.precision for part in hw.explain_model(rounded)}
    wide = hw.load(tmp_path / "m", into=own.Gpt(), dtype="float32")
    assert torch.equal(logits_of(wide, IDS), logits_of(model.float(), IDS))


def test_a_module_on_the_meta_device_is_filled_unless_a_buffer_is_not_stored(saved):
    with torch.device("meta"):
        model = own.Gpt()
    with pytest.raises(ValueError, match="steps is not stored"):
        hw.load(saved, into=model)
    model.steps = torch.arange(16)
    assert torch.equal(logits_of(hw.load(saved, into=model), IDS), logits_of(hw.load(saved, into=own.Gpt()), IDS))


def test_a_module_around_a_transformers_model(tmp_path):
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = tiny_model("bert").bert
            self.score = nn.Linear(self.body.config.hidden_size, 1)

        def forward(self, input_ids, **rest):
            return self.score(self.body(input_ids, **rest).last_hidden_state[:, 0])

    model, inputs = hw.remove_heads(Scorer().eval(), ["0.1", "1.*"]), dict(tiny_inputs("bert"))
    keep_units(model, zip(structure_of(model).feed_forwards, ([], [1, 2, 5]), strict=True))
    hw.save(hw.accelerate(model, precision="int8"), tmp_path / "m")
    assert torch.equal(logits_of(hw.load(tmp_path / "m", into=Scorer()), inputs), logits_of(model, inputs))


def untied():
    model = own.Gpt()
    model.say.weight = nn.Parameter(model.say.weight.clone())
    return model


def with_more():
    model = own.Gpt()
    model.more = nn.Linear(2, 2)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: own.Gpt(lambda: own.Block(heads=8)), "8 heads of 4, and the saved one's was 4 heads of 8"),
        (lambda: own.Gpt(lambda: own.Block(num_kv_heads=2)), "[kv]_proj"),
        (lambda: own.Gpt(lambda: own.Block(lambda: own.sequential(128))), r"128.*96"),
        (lambda: own.Gpt(lambda: own.Block(own.Swiglu)), "has no projection stack.0.think.0"),
        (lambda: own.Gpt(shared=True), "has no attention layer stack.1.mix"),
        (lambda: own.Gpt(norm=nn.Identity), "has no weight end"),
        (with_more, "the saved one has no weight more"),
        (untied, "say.weight and words.weight are tied"),
        (lambda: hw.remove_heads(own.Gpt(), "*"), "has lost heads"),
        (lambda: own.Gpt(lambda: own.Block(lambda: own.sequential(activation=nn.ReLU))), "computes something else"),
        (lambda: own.Gpt(lambda: own.Block(rotary=hw.Rotary())), "computes something else"),
        (lambda: hw.accelerate(own.Gpt(own.Parallel), precision="int8", keep_float=False), "strict=False"),
        (own.TorchTranslator, "has no attention layer"),
    ],
)
def test_the_wrong_module_is_refused_and_left_as_it_was(saved, build, message):
    assert_refused(saved, build(), message)


def test_other_code_is_taken_if_that_is_meant(saved):
    model = hw.load(saved, into=own.Gpt(own.Parallel), strict=False)
    assert torch.equal(model.end.weight, hw.load(saved, into=own.Gpt()).end.weight)


def test_a_module_that_no_input_fits_is_compared_by_its_parts(tmp_path):
    hw.save(own_model("loose"), tmp_path / "m")
    other = own.Loose()
    other.head[1] = nn.ReLU()
    assert_refused(tmp_path / "m", other, "but head computes something else")


def test_a_module_that_draws_random_numbers_or_is_gated_as_it_is_saved_still_loads(tmp_path):
    class Noisy(own.Gpt):
        def forward(self, ids):
            return super().forward(ids) + torch.randn(own.VOCAB)

    hw.save(model := own_model(Noisy), tmp_path / "m")
    assert torch.equal(hw.load(tmp_path / "m", into=Noisy()).offsets, model.offsets)
    with hw.gate_heads(model := own_model("gpt"), {"0.1": 0.0}):
        hw.save(model, tmp_path / "m")
    assert torch.equal(logits_of(hw.load(tmp_path / "m", into=own.Gpt()), IDS), logits_of(model, IDS))


def flip_last_byte(folder):
    data = (file := folder / "model-int8.safetensors").read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "checksum"),
        (lambda at: (file := at / "model-int8.safetensors").write_bytes(file.read_bytes()[:-9]), "not fully"),
        (lambda at: (at / "model-int8.safetensors").unlink(), "model-int8"),
        (lambda at: (at / "config.json").write_text("{"), "config.json is damaged"),
        (lambda at: (at / "config.json").unlink(), "config.json"),
        (lambda at: edit_config(at, lambda config: config["headwise"]["module"].pop("tied")), "must give"),
        (lambda at: edit_config(at, lambda config: config["headwise"]["module"]["tied"].clear()), "checksum"),
        (lambda at: edit_config(at, lambda config: config["headwise"].update(format=99)), "newer version"),
    ],
)
def test_a_damaged_folder_is_refused(saved, tmp_path, damage, message):
    for file in saved.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    damage(tmp_path)
    assert_refused(tmp_path, own.Gpt(), message, (ValueError, FileNotFoundError))


def test_an_interrupt_at_the_very_end_changes_nothing(saved, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(modules, "differing_part", interrupt)
    assert_refused(saved, own.Gpt(), None, KeyboardInterrupt)


def test_each_kind_of_folder_says_how_it_opens(saved):
    with pytest.raises(ValueError, match=r"weights of a Gpt.*into=model"):
        hw.load(saved)
    assert_refused(FIXTURES.parent / "format1", own.Gpt(), "Leave out into")
    assert_refused(saved, own.Gpt(), "already rounded to int8", precision="int4")
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        hw.load(saved, into=own.Gpt)


def test_saving_over_keeps_the_users_files_and_a_refusal_keeps_all(tmp_path):
    hw.save(model := pruned(), folder := tmp_path / "m")
    (folder / "vocab.txt").write_text("mine")
    hw.save(hw.accelerate(model, precision="int8"), folder)
    assert set(contents(folder)) == {
        folder / name for name in ("config.json", "headwise_files.json", "model-int8.safetensors", "vocab.txt")
    }
    before = contents(tmp_path)
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match=r"sparse.*torch\.save"):
        hw.save(model, folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["float32", "int8", "int4"])
def test_format_4_still_opens(name):
    expected = torch.tensor(json.loads((FIXTURES / name / "expected.json").read_text()))
    found = logits_of(hw.load(FIXTURES / name, into=build()), INPUTS)
    assert (found - expected).norm() <= (1e-5 if name == "float32" else 0.02) * expected.norm()
    assert_refused(FIXTURES / name, build(nn.ReLU), "computes something else")


@pytest.mark.slow
def test_transformers_is_not_needed(tmp_path):
    code = (
        "import sys; sys.modules.update(transformers=None, huggingface_hub=None)\n"
        "import headwise as hw; from tests.own_models import *\n"
        "hw.compress(model := Gpt(), [own_batch('gpt', seed) for seed in range(4)], keep=0.5)\n"
        f"hw.save(model, {str(tmp_path / 'm')!r}); hw.load({str(tmp_path / 'm')!r}, into=Gpt())"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
