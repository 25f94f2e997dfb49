import base64
import json
import re
import zlib

import numpy as np


def random_weights(*shape, seed=0, sharpness=2.0):
    scores = np.exp(sharpness * np.random.default_rng(seed).standard_normal(shape))
    return (scores / scores.sum(-1, keepdims=True)).astype(np.float32)


def described(view):
    page = getattr(view, "html", view)
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])


def contents(view):
    """What the page holds: a {head: map} for each sample, decoded without the viewer's code."""
    data = described(view)
    packed = iter(re.findall("<p>(.*?)</p>", re.search('<div id="weights" hidden>(.*?)</div>', view.html)[1]))
    samples = []
    for sample in data["samples"]:
        for shown in sample:
            shown["queries"], shown["keys"] = data["axes"][shown["queries"]], data["axes"][shown["keys"]]
            planes = np.frombuffer(zlib.decompress(base64.b64decode(next(packed))), np.uint8)
            low, high = planes.astype(int).reshape(2, len(shown["queries"]["tokens"]), -1)
            shown["weights"] = (low + 256 * high) / 10_000
            roles = data["roles"].get(shown["name"], shown["patterns"])
            shown["labels"] = [name for name, role in roles.items() if role["held"]]
        samples.append({shown["name"]: shown for shown in sample})
    return samples


def assert_shows(shown, weights, slack=1e-9):
    weights = np.asarray(weights, dtype=float)
    assert shown["weights"].shape == weights.shape
    assert np.abs(shown["weights"] - weights).max() <= 0.5e-4 + slack
