"""torch.compile, torch.export and ONNX, each run at sizes other than those traced."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import headwise as hw
from headwise import masks
from tests.nn.by_hand import assert_close
from tests.nn.subjects import SUBJECTS, Layer, inputs

pytestmark = pytest.mark.slow

BATCH, LENGTH = torch.export.Dim("batch"), torch.export.Dim("length")
DYNAMIC = ({0: BATCH, 1: LENGTH}, {0: BATCH, 1: LENGTH})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same_with_gradients(traced, model, x, keep):
    found, expected = traced(x.requires_grad_(), keep), model(x, keep)
    assert_close(found, expected)
    leaves = [x, *model.parameters()]
    gradients = (torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True) for y in (found, expected))
    for ours, eager in zip(*gradients, strict=True):
        assert_close(ours, eager, 1e-4)


@pytest.mark.parametrize(("name", "backend"), [*((name, "aot_eager") for name in SUBJECTS), ("layer", "inductor")])
def test_one_compiled_graph_serves_every_size(name, backend):
    model = SUBJECTS[name]()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same_with_gradients(compiled, model, *inputs(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(compiled, model, *inputs(6, 11))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_masks_from_lists_and_ints(dynamic):
    layer = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary())

    def run(x, counts, reach):
        mask = masks.lengths(counts) & masks.window(reach) & masks.lengths(x.shape[1] - 1)
        return layer(x, mask=mask, offset=[0, 1]) + layer(x, mask=masks.window(reach, reach), offset=reach)

    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length, counts, reach in ((5, [5, 3], 3), (7, [4, 6], 4), (9, [0, 9], 5)):
        x = torch.randn(2, length, 8)
        assert_close(compiled(x, counts, reach), run(x, counts, reach))


def test_a_compiled_layer_takes_masks_as_arguments():
    layer = hw.MultiHeadAttention(8, 2)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in (4, 6, 7):
        x, keep = inputs(2, length)
        for mask in (masks.causal() & masks.padding(keep), masks.lengths([length, 2])):
            assert_close(compiled(x, mask=mask), layer(x, mask=mask))


@torch.no_grad()
def test_compiled_decoding_stops_recompiling():
    layer, x, cache = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(2, 30, 8), hw.KVCache()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    steps = [compiled(token, mask=masks.causal(), cache=cache) for token in x.split(1, 1)]
    assert_close(torch.cat(steps, 1), layer(x, mask=masks.causal()))


@torch.no_grad()
def test_a_compiled_encoder_calls_ours_in_inference():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    encoder, (x, keep) = hw.patch(stock), inputs()  # torch's fused kernel gives NaN for the sample of padding alone
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, src_key_padding_mask=~keep), encoder.layers[0](x, src_key_padding_mask=~keep))


def test_compiled_dropout_is_fresh_on_each_call_and_seeded():
    compiled, (x, keep) = torch.compile(Layer(dropout=0.5), fullgraph=True, backend="aot_eager"), inputs()
    compiled(x, keep)
    torch.manual_seed(1)
    first, second = compiled(x, keep), compiled(x, keep)
    torch.manual_seed(1)
    assert torch.equal(compiled(x, keep), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("inside_a_checkpoint", [False, True])
def test_layers_replay_their_dropout_when_no_activations_are_saved(inside_a_checkpoint):
    ours = hw.MultiHeadAttention(8, 2, bias=False, dropout=0.5, output_dropout=0.5)
    drop_in = hw.compat.MultiheadAttention(8, 2, 0.5, bias=False)
    x, value = torch.randn(6, 8), torch.randn(6, 8, requires_grad=True)

    def total(value):
        return ours(x, x, value).sum() + drop_in(x, x, value)[0].sum()

    run = (lambda value: checkpoint(total, value, use_reentrant=False)) if inside_a_checkpoint else total
    with torch._functorch.config.patch(activation_memory_budget=0):
        found = torch.compile(run, fullgraph=True, backend="aot_eager")(value)
        found.backward()
    assert_close((value.grad * value).sum(), found)  # as it is linear in the values


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", SUBJECTS)
def test_export(name, strict, tmp_path):
    model = SUBJECTS[name]().eval()
    torch.export.save(
        torch.export.export(model, inputs(2, 3), dynamic_shapes=DYNAMIC, strict=strict), tmp_path / "m.pt2"
    )
    exported = torch.export.load(tmp_path / "m.pt2").module()
    for sizes in ((3, 5), (1, 1), (2, 70)):
        assert_close(exported(*(batch := inputs(*sizes))), model(*batch))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_jit_trace_does_not_freeze_the_length(name):
    model, batch = SUBJECTS[name]().eval(), inputs(3, 5)
    assert_close(torch.jit.trace(model, inputs(2, 3))(*batch), model(*batch))


class Cross(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary(), alibi=[0.5, 0.1])

    def forward(self, x, memory):
        return self.attention(x, memory, mask=masks.causal())


def run_in_onnx_runtime(model, example, dynamic_shapes):
    import onnxruntime

    proto = torch.onnx.export(model.eval(), example, dynamic_shapes=dynamic_shapes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]
    return lambda *batch: torch.tensor(session.run(None, {n: t.numpy() for n, t in zip(names, batch, strict=True)})[0])


@pytest.mark.parametrize("name", SUBJECTS)
def test_onnx(name):
    model = SUBJECTS[name]()
    run = run_in_onnx_runtime(model, inputs(2, 3), DYNAMIC)
    for sizes in ((3, 5), (1, 1), (2, 70)):
        assert_close(run(*(batch := inputs(*sizes))), model(*batch))


def test_queries_and_keys_have_lengths_of_their_own():
    model, example = Cross().eval(), (torch.randn(2, 3, 8), torch.randn(2, 5, 8))
    shapes = ({1: LENGTH}, {1: torch.export.Dim("keys")})
    exported = torch.export.export(model, example, dynamic_shapes=shapes).module()
    for run in (exported, run_in_onnx_runtime(model, example, shapes)):
        for queries, keys in ((7, 2), (4, 4), (1, 9)):
            assert_close(run(*(batch := (torch.randn(2, queries, 8), torch.randn(2, keys, 8)))), model(*batch))


class TakesMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = hw.MultiHeadAttention(8, 2)

    def forward(self, x, mask):
        return self.attention(x, mask=mask)


def mask_inputs(batch, length, reach=2):
    """x, a mask with every kind of part, and that mask's tensors."""
    x, keep = inputs(batch, length)
    counts, rows, ids, pairs = keep.sum(1), keep.sum(1), keep.cumsum(1) // 3, torch.rand(length, length) < 0.2
    near = masks.window(reach) | masks.lengths(1) | masks.documents(ids)
    mask = near & masks.padding(keep) & masks.lengths(counts, rows) & masks.block(pairs)
    return x, mask, (ids, keep, counts, rows, pairs)


def mask_example():
    x, mask, (ids, keep, counts, rows, pairs) = mask_inputs(2, 3)
    shapes = torch.export.ShapesCollection()
    shapes[x] = shapes[ids] = shapes[keep] = {0: BATCH, 1: LENGTH}
    shapes[counts] = shapes[rows] = {0: BATCH}
    shapes[pairs] = {0: LENGTH, 1: LENGTH}
    return (x, mask), shapes


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_a_mask_as_an_argument(strict, tmp_path):
    model, (example, shapes) = TakesMask().eval(), mask_example()
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2")
    exported = torch.export.load(tmp_path / "m.pt2").module()
    x, mask, _ = mask_inputs(4, 9)
    assert_close(exported(x, mask), model(x, mask))
    with pytest.raises(ValueError, match="tree spec"):
        exported(*mask_inputs(4, 9, reach=3)[:2])


def test_the_tensors_of_a_mask_argument_are_onnx_inputs():
    model, (example, shapes) = TakesMask(), mask_example()
    run = run_in_onnx_runtime(model, example, shapes.dynamic_shapes(model, example))
    x, mask, tensors = mask_inputs(4, 9)
    assert_close(run(x, *tensors), model(x, mask))


@torch.no_grad()
def test_a_compiled_step_notices_another_memory():
    layer, cache = hw.MultiHeadAttention(8, 2), hw.KVCache()
    x, memory = torch.randn(2, 1, 8), torch.randn(2, 5, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for given in (memory, memory, memory.clone()):
        assert_close(compiled(x, given, cache=cache), layer(x, memory))
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(x, memory + 1, cache=cache)
