"""What any PyTorch module is expected to work with, in eager mode."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import headwise as hw
from headwise import compat, masks
from tests.nn.by_hand import assert_close
from tests.nn.subjects import SUBJECTS, Layer, inputs


@pytest.fixture(params=SUBJECTS)
def model(request):
    return SUBJECTS[request.param]()


def widened(model):
    """A float64 copy. It runs on the reference backend, whose derivatives are autograd's own."""
    return copy.deepcopy(model).double()


def loss(model, x, keep):
    return model(x, keep).sin().sum()


def test_these_tests_reach_the_kernel():
    q = torch.randn(3, 2, 5, 4, requires_grad=True)
    assert hw.explain(q, q, q, masks.causal(), dropout=0.1).backend == "cpu"


def test_autocast(model):
    x, keep = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        found = model(x.requires_grad_(), keep)
    expected = model(x, keep)
    assert not torch.equal(found.float(), expected)
    assert_close(found, expected, 0.05)
    assert_close(*(torch.autograd.grad(output.sin().sum(), x)[0] for output in (found, expected)), 0.1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ["layer", "drop-in", "patched encoder"])
def test_torchscript_is_refused_in_one_line(name):
    with pytest.raises(NotImplementedError, match=r"^torch.jit.script cannot .*: use torch.export$"):
        torch.jit.script(SUBJECTS[name]())


def test_double_backward(model):
    x, keep = inputs()

    def second_gradient(model, x):
        (first,) = torch.autograd.grad(loss(model, x.requires_grad_(), keep), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *model.parameters()], materialize_grads=True)

    for found, expected in zip(second_gradient(model, x), second_gradient(widened(model), x.double()), strict=True):
        assert_close(found, expected, 1e-3)


def test_jvp_matches_finite_differences(model):
    (x, keep), tangent, wide = inputs(), torch.randn(3, 5, 8), widened(model)
    step = 1e-6 * tangent.double()
    expected = (wide(x + step, keep) - wide(x - step, keep)) / 2e-6
    assert_close(torch.func.jvp(lambda x: model(x, keep), (x,), (tangent,))[1], expected, 1e-4)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent), keep)).tangent, expected, 1e-4)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_of_grad_gives_each_sample_its_own_gradient(model):
    x, keep = inputs()
    parameters = dict(model.named_parameters())

    def sample_loss(parameters, x, keep):
        return torch.func.functional_call(model, parameters, (x[None], keep[None])).sin().sum()

    found = torch.func.vmap(torch.func.grad(sample_loss), (None, 0, 0))(parameters, x, keep)
    for sample in range(len(x)):
        value = sample_loss(parameters, x[sample], keep[sample])
        expected = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
        for name, gradient in zip(parameters, expected, strict=True):
            assert_close(found[name][sample], gradient, 1e-4)


def test_vmap_maps_over_the_tensors_of_a_mask():
    layer, (x, keep) = hw.MultiHeadAttention(8, 2), inputs()
    mask = masks.padding(keep) & (masks.window(1) | masks.lengths(keep.sum(1)))
    assert_close(torch.func.vmap(lambda x, mask: layer(x, mask=mask))(x, mask), layer(x, mask=mask))


def test_vectorised_jacobian(model):
    x, keep = inputs(2, 3)
    jacobian = torch.autograd.functional.jacobian
    expected = torch.func.jacrev(lambda x: model(x, keep))(x)
    assert_close(jacobian(lambda x: model(x, keep), x, vectorize=True), expected, 1e-4)


@pytest.mark.parametrize("name", SUBJECTS)
def test_built_and_run_on_the_meta_device_then_loaded(name):
    source, (x, keep) = SUBJECTS[name](), inputs()
    with torch.device("meta"):
        model = SUBJECTS[name]()
    sketch = model(x.to("meta"), keep.to("meta"))
    sketch.sum().backward()
    assert (sketch.is_meta, sketch.shape) == (True, source(x, keep).shape)
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(model(x, keep), source(x, keep))


def test_reset_parameters_fills_an_empty_layer():
    layer = hw.MultiHeadAttention(16, 4, scoring="additive", device="meta").to_empty(device="cpu")
    for parameter in layer.parameters():
        nn.init.constant_(parameter, torch.nan)
    layer.reset_parameters()
    assert all(0 < parameter.abs().max() <= 0.5 for parameter in layer.parameters())


def test_deepcopy_and_pickle(model):
    x, keep = inputs()
    expected, copies = model(x, keep), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert all(torch.equal(other(x, keep), expected) for other in copies)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    model, (x, keep), gradients = Layer(dropout=0.5, output_dropout=0.2), inputs(), []
    for run in (model, lambda *arguments: checkpoint(model, *arguments, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        loss(run, leaf, keep).backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj", "out_proj"])
@torch.no_grad()
def test_hooks_on_a_projection_take_effect(name):
    layer, x = hw.MultiHeadAttention(8, 2).eval(), torch.randn(2, 3, 8)
    doubled = copy.deepcopy(layer)
    for parameter in getattr(doubled, name).parameters():
        parameter *= 2
    getattr(layer, name).register_forward_hook(lambda module, args, output: 2 * output)
    assert_close(layer(x), doubled(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [("layer", ["q_proj", "k_proj", "v_proj", "out_proj"]), ("drop-in", ["attention"]), ("drop-in", ["out_proj"])],
)
def test_lora_trains_and_merges(name, targets):
    import peft

    base, (x, keep) = SUBJECTS[name](), inputs()
    before = base(x, keep)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    adapted = model(x, keep)
    adapted.sin().sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert (adapted - before).abs().max() > 1e-2
    assert_close(model.merge_and_unload()(x, keep), adapted)


def test_calls_from_several_threads(model):
    batches = [inputs(2, length) for length in range(20, 28)]

    def run(batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(loss(model, x, batch[1]), x)[0]

    with ThreadPoolExecutor(4) as pool:
        for found, batch in zip(list(pool.map(run, batches)), batches, strict=True):
            assert_close(found, run(batch))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
@torch.no_grad()
def test_in_dataloader_workers(start):
    layer = compat.MultiheadAttention(32, 4).requires_grad_(False)
    samples = list(torch.randn(4, 200, 32))
    encoded = Encoded(layer, samples)
    expected = [encoded[index] for index in range(4)]  # the parent's threads are running before it forks
    loader = DataLoader(encoded, batch_size=None, num_workers=2, multiprocessing_context=start, timeout=120)
    assert_close(torch.stack(list(loader)), torch.stack(expected))


class Encoded(torch.utils.data.Dataset):
    def __init__(self, layer, samples):
        self.layer, self.samples = layer, samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.layer(*[self.samples[index]] * 3, need_weights=False)[0]
