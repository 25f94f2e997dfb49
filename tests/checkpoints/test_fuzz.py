"""A damaged checkpoint is refused in one line, or gives the answers that it always gave."""

import json
import os
import random
import shutil

import pytest

import headwise as hw
from tests.models.helpers import assert_close, edit_config, first_layers, forward
from tests.tiny_models import tiny_inputs, tiny_model

ROUNDS = int(os.environ.get("HEADWISE_FUZZ_ROUNDS", "60"))
JUNK = [None, True, -1, 0, 1, 3, 2.0, 99, float("nan"), "", "1", "x\ny", [], [0], [-1], [[0]], ["0"], {}, {"0": [1]}]


def change_a_value(tree, rng):
    """Replace, rename or delete one entry, at any depth."""
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.8:
        change_a_value(tree[key], rng)
    elif rng.random() < 0.7:
        tree[key] = rng.choice(JUNK)
    elif isinstance(tree, dict) and rng.random() < 0.5:
        tree[rng.choice(["0", "1", "2", "cross.1", "encoder.0", ""])] = tree.pop(key)
    else:
        del tree[key]


def damage_the_manifest(folder, rng):
    edit_config(folder, lambda config: change_a_value(config["headwise"], rng))


def damage_the_header(folder, rng):
    data = (file := next(folder.glob("*.safetensors"))).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if rng.random() < 0.2:
        header[rng.choice(list(header))]["dtype"] = "I32"
    else:
        change_a_value(header, rng)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def damage_the_bytes(folder, rng):
    file = next(folder.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    at = rng.randrange(rng.choice([8, 200, len(data)]))
    data[at : rng.choice([at + 1, at + 9, len(data)])] = rng.randbytes(rng.choice([0, 1, 9]))
    file.write_bytes(data)


def damage_the_settings(folder, rng):
    edit_config(folder, lambda config: change_a_value(config, rng))


def damage_a_file(folder, rng):
    file = rng.choice(sorted(folder.iterdir()))
    data = file.read_bytes()
    if rng.random() < 0.2 and file.name != "generation_config.json":  # a model need not have that one
        file.unlink()
    else:
        file.write_bytes(rng.choice([b"", data[: len(data) // 2], bytes(len(data)), b"\xef\xbb\xbf" + data]))


DAMAGE = [damage_the_manifest, damage_the_header, damage_the_bytes, damage_the_settings, damage_a_file]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("family", "precision"), [("t5", "float32"), ("llama", "int4")])
def test_fuzz_the_loader(family, precision, damage, tmp_path):
    model = tiny_model(family)
    model.generation_config.max_new_tokens = 7
    hw.remove_heads(model, first_layers(model))
    hw.save(hw.accelerate(model, precision=precision, batches=[tiny_inputs(family)]), tmp_path / "whole")
    expected, refusals = forward(model, family), 0
    for seed in range(ROUNDS):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(seed))
        damage(folder, random.Random(seed))
        try:
            loaded = hw.load(folder)
        except (ValueError, OSError) as error:
            assert str(error).startswith(f"cannot load {folder}: ") and "\n" not in str(error)
            refusals += 1
        else:
            if damage is not damage_the_settings:  # another valid setting is another model
                assert hw.list_heads(loaded) == hw.list_heads(model), seed
                assert loaded.generation_config.max_new_tokens == 7, seed
                assert_close(forward(loaded, family), expected)
        shutil.rmtree(folder)
    assert refusals > ROUNDS // 4
