"""Every write to a weight shows at the next call, by whatever route it comes."""

import copy
import ctypes
import sys

import numpy as np
import peft
import pytest
import torch
from torch import nn

import headwise as hw
from headwise.backends.cpu import core
from tests.acceleration.helpers import PRECISIONS, accelerated, assert_near, encoder, natively
from tests.tiny_models import tiny_inputs, tiny_model

BATCH = tiny_inputs("bert", padded=False)
pytestmark = pytest.mark.usefixtures("without_gradients")


def through_pointer(weight):
    memory = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    memory.owner = weight.detach()
    return np.frombuffer(memory, np.float32)


VIEWS = {
    "data": lambda weight: weight.data,
    "slice of an alias": lambda weight: weight.detach()[:],
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "dlpack of the parameter": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "storage": lambda weight: torch.empty(0).set_(weight.untyped_storage()),
    "pointer": through_pointer,
}
PLACES = {
    "bert": ["encoder.layer.0.attention.self.value.weight", "encoder.layer.1.output.dense.bias"],
    "gpt2": ["h.0.attn.c_proj.weight", "h.1.mlp.c_proj.bias"],
}
PLACES["bert"] += ["embeddings.LayerNorm.weight"]


def base_model(family):
    return tiny_model(family, architecture={"bert": "BertModel", "gpt2": "GPT2Model"}[family])


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the weights that have been read in full."""
    sizes, digest = [], core.native.digest
    monkeypatch.setattr(core.native, "digest", lambda weight: sizes.append(weight.numel()) or digest(weight))
    return sizes


@pytest.mark.parametrize("family", PLACES)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("made", ["before accelerate", "before a call", "after a call"])
def test_one_value_written_through_a_view(family, view, made):
    stock = base_model(family)
    model = copy.deepcopy(stock)

    def views_if(now):
        return [VIEWS[view](model.get_parameter(name)) for name in PLACES[family]] if made == now else []

    views = views_if("before accelerate")
    hw.accelerate(model)
    views += views_if("before a call")
    natively(model, **BATCH)
    views += views_if("after a call")
    for _ in range(2):
        for name, each in zip(PLACES[family], views, strict=True):
            before = natively(model, **BATCH)[0]
            each.reshape(-1)[7] += 3
            stock.get_parameter(name).view(-1)[7] += 3
            assert not torch.allclose(stock(**BATCH)[0], before, atol=1e-3)
            assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


def _transposed(one, _):
    one.data = one.data.T


def _swapped(one, other):
    one.data, other.data = other.data, one.data


def _negated_twice_in_new_memory(one, _):
    for _ in range(3):  # the allocator is likely to give back the first address
        one.data = -one.data


def _two_rows_exchanged(one, _):
    one.data[[1, 2]] = one.data[[2, 1]]


@pytest.mark.parametrize("change", [_transposed, _swapped, _negated_twice_in_new_memory, _two_rows_exchanged])
def test_changes_that_keep_the_memory_or_the_values(change):
    stock = base_model("bert")
    model = accelerated(stock)
    for each in (model, stock):
        attention = each.encoder.layer[0].attention.self
        change(attention.query.weight, attention.value.weight)
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


@pytest.mark.parametrize("family", ["llama", "roberta"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_of_a_tied_table(family, precision, hashed):
    stock, batch = tiny_model(family, tie_word_embeddings=True), tiny_inputs(family, padded=False)
    model = accelerated(stock, precision)
    for each in (model, stock):
        each.get_input_embeddings().weight.data[40] = torch.arange(each.config.hidden_size) / 9
    assert_near(natively(model, **batch).logits[..., 40], stock(**batch).logits[..., 40], precision)
    hashed.clear()
    natively(model, **batch)
    assert model.get_input_embeddings().weight.numel() not in hashed  # looking rows up is no write


def test_two_models_that_share_a_weight_both_see_a_write():
    stock = base_model("bert")
    first = accelerated(stock)
    second = hw.accelerate(copy.deepcopy(stock, {id(stock.pooler.dense.weight): first.pooler.dense.weight}))
    for each in (stock, first):
        each.pooler.dense.weight.data[3] *= -1
    for model in (first, second):
        assert_near(natively(model, **BATCH).pooler_output, stock(**BATCH).pooler_output)


@pytest.mark.parametrize("memory", ["numpy's", "mapped by numpy", "shared"])
def test_memory_that_torch_does_not_own(memory, tmp_path):
    stock = base_model("bert")
    model, array = copy.deepcopy(stock), stock.pooler.dense.weight.detach().numpy().copy()
    if memory == "shared":
        array = np.frombuffer(through_pointer(model.share_memory().pooler.dense.weight), np.float32).reshape(32, 32)
        del array.base.base.owner  # like another process, it holds no tensor
    else:
        if memory == "mapped by numpy":
            np.save(tmp_path / "weight.npy", array)
            array = np.load(tmp_path / "weight.npy", mmap_mode="c")
        model.pooler.dense.weight.data = torch.from_numpy(array)
    natively(hw.accelerate(model), **BATCH)
    array[3, 4] += 2
    stock.pooler.dense.weight[3, 4] += 2
    assert_near(natively(model, **BATCH).pooler_output, stock(**BATCH).pooler_output)
    assert "read again at each call" in hw.explain_model(model)[0].reason


@pytest.mark.parametrize("family", PLACES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_calls_read_no_float_weight_unless_a_view_is_held(family, precision, hashed, tmp_path):
    base_model(family).save_pretrained(tmp_path)
    model = type(base_model(family)).from_pretrained(tmp_path) if sys.platform == "linux" else base_model(family)
    expected = model(**BATCH)[0]
    hw.accelerate(model, precision=precision)

    def read_by_a_call():
        hashed.clear()
        assert_near(natively(model, **BATCH)[0], expected, precision)
        return hashed.copy()

    assert read_by_a_call() == []
    weight = model.get_parameter(PLACES[family][0])
    view = weight.detach().numpy()
    assert read_by_a_call() == read_by_a_call() == [view.size]
    del view
    assert (read_by_a_call(), read_by_a_call()) == ([weight.numel()], [])
    state = model.state_dict()  # aliases that are made later cannot write unseen
    assert state and read_by_a_call() == []


def test_the_loss_of_an_earlier_step_costs_nothing(hashed):
    model = accelerated(base_model("bert"))
    with torch.enable_grad():
        (loss := model(**BATCH).pooler_output.sum()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    natively(model, **BATCH)
    hashed.clear()
    natively(model, **BATCH)
    assert loss.grad_fn is not None and not hashed


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone])
def test_a_weight_that_is_no_parameter(kind):
    stock = base_model("bert")
    norm, weight = stock.embeddings.LayerNorm, stock.embeddings.LayerNorm.weight.data
    del norm.weight
    norm.weight = kind(weight)
    natively(model := accelerated(stock), **BATCH)
    for each in (model, stock):
        each.embeddings.LayerNorm.weight[3] = 5
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


def test_unpatch_leaves_weights_that_can_be_resized():
    weight = hw.unpatch(accelerated(encoder())).pooler.dense.weight
    assert weight.data.resize_(64, 32).zero_().sum() == 0


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_sparse_adapter_that_is_merged(family):
    batch, targets = tiny_inputs(family, padded=False), ["query", "value", "q_proj", "v_proj"]
    torch.manual_seed(0)
    stock = peft.get_peft_model(tiny_model(family), peft.ShiraConfig(r=1, target_modules=targets, random_seed=0)).eval()
    untuned = stock(**batch).logits
    for name, weight in stock.named_parameters():
        if "shira" in name:
            nn.init.normal_(weight)
    model = accelerated(stock)
    model(**batch)
    for each in (model, stock):
        each.merge_adapter()
    assert not torch.allclose(stock(**batch).logits, untuned, atol=1e-2)
    assert_near(natively(model, **batch).logits, stock(**batch).logits)


def test_the_digest_changes_with_any_one_bit_or_exchange():
    values = torch.randn(40_000, generator=torch.Generator().manual_seed(0))
    for values in (values, torch.zeros(67), values[:5]):  # noqa: B020
        bits, seen = values.view(torch.int32), [core.native.digest(values)]
        for place in {*range(min(20, len(values))), len(values) // 2, len(values) - 1}:
            for bit in (1, 1 << 12, -(1 << 31)):
                bits[place] ^= bit
                seen.append(core.native.digest(values))
                bits[place] ^= bit
        seen += [core.native.digest(values.roll(shift)) for shift in (1, 2, 16, 16_384) if len(values) > 100]
        assert len(set(seen)) == len(seen)
