"""Changes to a model end cleanly: under threads, in copies, in any order, and after an interrupt at any point."""

import copy
import gc
import io
import linecache
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import permutations
from operator import methodcaller
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import CLIPConfig, CLIPModel

import headwise as hw
from headwise.models.copies import private_copy
from headwise.models.edits import is_hooked
from tests.compression.helpers import Classifier, seeded, torch_encoder, vectors
from tests.models.pairs import close, main_output
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested"),
]
KINDS = ["torch", "ours", "bert", "gpt2"]
BLOCKS = {
    "gate": lambda model, **options: hw.gate_heads(model, {"0.1": 0.0}, **options),
    "record": hw.record,
}


def subject(kind):
    """A model, and a function that runs it or a copy of it."""
    x = vectors(1, 2)[0]["x"]
    if kind == "torch":
        padding = torch.arange(5) >= torch.tensor([[4], [3]])
        return seeded(torch_encoder, True), lambda model: model(x, src_key_padding_mask=padding)
    if kind == "ours":
        return seeded(Classifier), lambda model: model(x)
    inputs = tiny_inputs(kind, padded=kind != "gpt2")
    return tiny_model(kind), lambda model: main_output(model(**inputs))


def state(model):
    """Every class, attribute name, hook, choice of attention and weight."""
    return [
        (
            type(module),
            sorted(vars(module)),
            {name: list(table) for name, table in vars(module).items() if "hooks" in name and isinstance(table, dict)},
            getattr(getattr(module, "config", None), "_attn_implementation", None),
            [parameter.tolist() for parameter in module.parameters(recurse=False)],
        )
        for module in model.modules()
    ]


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(function), *args).result()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_open_and_close_while_another_thread_runs_the_model(kind, block):
    model, run = subject(kind)
    before, expected, done = state(model), run(model), threading.Event()

    def serve():
        try:
            return [run(model) for _ in range(15)]
        finally:
            done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(torch.no_grad()(serve))
            while not done.is_set():
                with BLOCKS[block](model, local=True):
                    done.wait(1e-3)
    finally:
        sys.setswitchinterval(interval)
    for answer in answers.result():
        close(answer, expected)
    assert state(model) == before


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_block_may_open_or_close_in_the_middle_of_a_pass(kind, block, opens):
    model, run = subject(kind)
    expected = run(model)
    for module in [module for module in model.modules() if isinstance(module, nn.Linear | nn.LayerNorm)]:
        with ExitStack() as stack:

            def enter(stack=stack):
                elsewhere(stack.enter_context, BLOCKS[block](model, local=True))

            if not opens:
                enter()
            with module.register_forward_pre_hook(lambda *_, act=enter if opens else stack.close: act()):
                close(run(model), expected)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_only_a_local_block_leaves_other_threads_alone(kind, local):
    model, run = subject(kind)
    plain, gated = run(model), run(hw.remove_heads(copy.deepcopy(model), ["0.1"]))
    assert not torch.allclose(plain, gated, atol=1e-3)
    with hw.gate_heads(model, {"0.1": 0.0}, local=local), hw.record(model, local=local) as maps:
        close(elsewhere(run, model), plain if local else gated)
        assert len(maps) == (0 if local else 8)
        assert elsewhere(is_hooked, list(model.modules())) is not local
        close(run(model), gated)
        assert len(maps) == 8
        assert is_hooked(model.modules())


def test_two_threads_record_batches_of_different_lengths_from_torchs_encoder():
    model, together = seeded(torch_encoder, True), threading.Barrier(2, timeout=30)

    def meet(*_):
        together.wait()

    def map_shape(length):
        with torch.no_grad(), hw.record(model, "1.0", local=True) as maps:
            meet()
            model(torch.ones(1, length, 16), src_key_padding_mask=torch.arange(length)[None] >= 3)
        return maps["1.0"].shape

    model.layers[0].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(map_shape, [5, 9])) == [(1, 5, 5), (1, 9, 9)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_has_lasting_edits_and_no_temporary_ones(kind, patched, duplicate):
    model, run = subject(kind)
    stock, expected = state(model), run(model)
    before = state(hw.patch(model) if patched else model)
    with hw.gate_heads(model, {"0.1": 0.0}), hw.record(model) as maps:
        twin = duplicate(model)
        close(run(twin), expected)
        assert not maps
    assert state(twin) == before
    assert state(hw.unpatch(twin)) == stock
    assert state(model) == before


def test_a_copy_of_a_parametrized_layer_is_not_gated():
    model, run = subject("torch")
    nn.utils.parametrizations.weight_norm(model.layers[0].self_attn.out_proj)
    expected = run(model)
    with hw.gate_heads(model, {"0.1": 0.0}):
        assert not torch.allclose(run(model), expected, atol=1e-3)
        close(run(copy.deepcopy(model)), expected)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("kind", ["torch", "gpt2"])
def test_overlapping_blocks_close_in_any_order(kind, order):
    model, run = subject(kind)
    before, blocks = state(model), [hw.record(model, "0.0"), hw.record(model, "0.0"), BLOCKS["gate"](model)]
    maps = [block.__enter__() for block in blocks]
    blocks[order[0]].__exit__(None, None, None)
    run(model)
    assert [len(maps[number]) for number in (0, 1)] == [order[0] != 0, order[0] != 1]
    for number in order[1:]:
        blocks[number].__exit__(None, None, None)
    assert state(model) == before


@pytest.mark.parametrize("kind", ["torch", "gpt2"])
def test_patching_and_unpatching_inside_a_block_outlast_it(kind):
    model, run = subject(kind)
    stock, patched = state(model), state(hw.patch(copy.deepcopy(model)))
    for change, after in [(hw.patch, patched), (hw.unpatch, stock)]:
        with hw.record(model):
            run(change(model))
        assert state(model) == after


@contextmanager
def interrupted_at(step):
    """Ctrl-C at this line, counted from the first edit, among those of ours that run. Yields the count so far."""
    package, lines = str(Path(hw.__file__).parent), []

    def trace(frame, event, _):
        if linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() == "with _lock:":
            return trace  # an error from the tracer here would skip the lock's release
        if event == "line" and (lines or frame.f_code.co_filename.endswith("edits.py")):
            lines.append(frame.f_code.co_name)
            if len(lines) == step:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(package) else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize(
    ("prepare", "change"),
    [
        (hw.unpatch, hw.patch),
        (hw.patch, hw.unpatch),
        (hw.unpatch, lambda model: hw.remove_heads(model, "0.*")),
    ],
    ids=["patch", "unpatch", "remove_heads"],
)
@pytest.mark.parametrize("kind", ["torch", "bert"])
def test_an_interrupted_change_leaves_the_model_as_it_was(kind, prepare, change):
    model = prepare(subject(kind)[0])
    before = state(model)
    change(copy.deepcopy(model))  # the first call runs more lines: it imports and fills caches
    spare = copy.deepcopy(model)
    with interrupted_at(None) as lines:
        change(spare)
    assert state(spare) != before
    finished = len(lines) - lines[::-1].index("__exit__") - 4  # from here on, the change stands
    for step in range(finished, 1, -finished // 25):
        with pytest.raises(KeyboardInterrupt), interrupted_at(step):
            change(model)
        assert state(model) == before, step


@pytest.mark.parametrize("kind", KINDS)
def test_a_private_copy_shares_the_weights_and_nothing_that_can_be_edited(kind):
    model, run = subject(kind)
    expected, before = run(model), state(model.train())
    twin = private_copy(model)
    assert [weight.data_ptr() for weight in twin.parameters()] == [weight.data_ptr() for weight in model.parameters()]
    close(run(twin)[:, :3], expected[:, :3])
    with hw.gate_heads(hw.patch(twin), {"0.1": 0.0}), hw.record(twin):
        assert state(model) == before
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_private_copy_runs_its_own_modules_through_a_wrapped_forward():
    model, run = subject("ours")
    gated = run(hw.remove_heads(copy.deepcopy(model), ["0.1"]))
    inner = model.forward
    model.forward = lambda x: 2 * inner(x)
    with hw.gate_heads(twin := private_copy(model), {"0.1": 0.0}):
        close(run(twin), 2 * gated)


def test_a_gate_reaches_torchs_layer_through_a_wrapped_forward():
    layer, x = seeded(nn.MultiheadAttention, 8, 2), torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    zeroed = copy.deepcopy(layer)
    zeroed.out_proj.weight[:, 4:] = 0
    inner = layer.forward
    layer.forward = wrapper = lambda x: 2 * inner(x, x, x)[0]
    with hw.gate_heads(layer, {"0.1": 0.0}):
        close(layer(x), 2 * zeroed(x, x, x)[0])
    assert layer.forward is wrapper


def test_the_hooks_that_transformers_leaves_behind_do_not_count():
    model = tiny_model("bert")
    model(**tiny_inputs("bert"), output_hidden_states=True)
    assert any(module._forward_hooks for module in model.modules())
    assert not is_hooked(model.modules())
    with model.classifier.register_forward_hook(lambda *_: None):
        assert is_hooked(model.modules())


@pytest.mark.parametrize("kind", ["torch", "bert"])
def test_a_patched_model_is_freed_at_once(kind):
    model = pickle.loads(pickle.dumps(hw.patch(subject(kind)[0])))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def compiled_whole(model):
    return torch.compile(model, backend="eager")


def compiled_by_layer(model):
    for layer in (layer for part in model.modules() if isinstance(part, nn.ModuleList) for layer in part):
        layer.compile(backend="eager")
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "prepare", "compile_"),
    [
        ("ours", hw.patch, compiled_whole),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("torch", hw.unpatch, compiled_whole),
                ("bert", hw.unpatch, compiled_whole),
                ("bert", hw.accelerate, compiled_whole),
                ("gpt2", hw.patch, compiled_by_layer),
            ]
        ),
    ],
)
def test_a_model_that_was_compiled_earlier_obeys_each_block(kind, prepare, compile_):
    (stock, run), model = subject(kind), prepare(subject(kind)[0])
    torch.compiler.reset()
    if kind == "torch":  # with no padding, as its uncompiled encoder alone gives zeros there
        run = methodcaller("__call__", vectors(1, 2)[0]["x"])
    plain, before = run(compiled := compile_(model)), state(model)
    by_position = torch.linspace(0, 2, 5 if kind in ("torch", "ours") else 7)[None]
    for block, given in [
        (hw.gate_heads, {"0.1": 0.0}),
        (hw.gate_heads, {"0.1": 3.0}),
        (hw.gate_heads, {"1.2": by_position}),
        (hw.replace_heads, {"0.1": 2.0}),
    ]:
        with block(stock, given), block(compiled, given):
            close(run(compiled), expected := run(stock))
        assert not torch.allclose(expected, plain, atol=1e-4)
    for heads, what in [("0.*", "weights"), ("1.*", "weights"), ("1.*", "outputs")]:
        with hw.record(stock, heads, what=what) as expected, hw.record(compiled, heads, what=what) as maps:
            close(run(compiled), run(stock))
        assert list(maps) == list(expected)
        for head in expected:
            close(maps[head], expected[head])
    assert state(model) == before
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(compiled), plain)
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["bert", "mpnet", "t5"])
@pytest.mark.parametrize(
    "change",
    [
        hw.patch,
        hw.accelerate,
        lambda model: hw.remove_heads(model, hw.list_heads(model)[:5]),
        lambda model: hw.remove_heads(hw.patch(model), hw.list_heads(model)[1]),
    ],
    ids=["patch", "accelerate", "remove_heads", "both"],
)
def test_a_model_that_shares_its_config_is_left_alone(family, change, tmp_path):
    model = tiny_model(family)
    other = type(model)(model.config).eval()
    before, settings = state(other), copy.deepcopy(vars(other.config))
    with hw.record(model):
        assert state(other) == before
    assert model.config is other.config
    change(model)
    assert (state(other), vars(other.config)) == (before, settings)
    other.save_pretrained(tmp_path)
    assert "headwise" not in (tmp_path / "config.json").read_text()
    assert (model.config is model.base_model.config) and type(model.config) is type(other.config)


def test_patching_inside_a_block_gives_every_module_the_models_own_config():
    with hw.record(model := tiny_model("mpnet")):
        hw.patch(model)
    assert {id(module.config) for module in model.modules() if "config" in vars(module)} == {id(model.config)}


def test_unpatching_one_of_two_models_with_one_config_leaves_the_other_patched():
    model = hw.patch(tiny_model("bert"))
    other = hw.unpatch(type(model)(model.config))
    assert (model.config._attn_implementation, other.config._attn_implementation) == ("headwise", "sdpa")


def test_a_setting_that_is_changed_inside_a_block_outlasts_it(tmp_path):
    model = tiny_model("bert")
    with hw.record(model):
        model.config.problem_type = "regression"
        model.save_pretrained(tmp_path)
        assert type(pickle.loads(pickle.dumps(model.config))) is model.config_class
    assert model.config.problem_type == model.config_class.from_pretrained(tmp_path).problem_type == "regression"


def test_each_tower_is_recorded_and_a_private_copy_made_meanwhile_is_plain():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 16, "patch_size": 8})
    model, inputs = CLIPModel(config).eval(), tiny_inputs("bert") | tiny_inputs("vit")
    saved, expected = config.to_json_string(), model(**inputs).logits_per_image
    with hw.record(model) as maps:
        assert model.config.text_config is model.text_model.config
        assert model.config.to_json_string() == saved
        close(model(**inputs).logits_per_image, expected)
        twin = private_copy(model)
    assert len(maps) == 4
    assert type(twin.config) is CLIPConfig and twin.config.text_config is twin.text_model.config
    close(hw.patch(twin)(**inputs).logits_per_image, expected)
    assert config.text_config._attn_implementation == "sdpa"


def test_a_replica_for_data_parallel_runs_its_own_weights_under_a_gate():
    layer = hw.MultiHeadAttention(8, 2)
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # from now on, blocks must reach compiled code too
    with hw.gate_heads(layer, {"0.1": 0.0}):
        replica = layer.out_proj._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(8), None
        assert replica(torch.ones(1, 1, 8)).tolist() == [[[1.0] * 4 + [0.0] * 4]]
    torch.compiler.reset()


def test_a_local_block_leaves_other_threads_on_the_fast_path():
    model, run = subject("bert")
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # from now on, blocks must reach compiled code too
    expected = run(hw.accelerate(model, precision="int8"))
    with hw.gate_heads(model, {"0.1": 0.0}, local=True), hw.record(model, local=True):
        assert torch.equal(elsewhere(run, model), expected)
    torch.compiler.reset()
