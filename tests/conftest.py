import gc

import pytest
import torch
import transformers.dynamic_module_utils


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Every full collection would otherwise walk the libraries' million objects, for half of the suite's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_module_cache(tmp_path_factory, monkeypatch):
    """transformers copies a folder's code to a cache before it runs it."""
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
    monkeypatch.setenv("HF_MODULES_CACHE", cache)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
