"""A scene as one HTML file. assets/data.js reads what this writes."""

import base64
import html
import json
import zlib
from importlib.resources import files
from string import Template

import numpy as np

from headwise.models.names import Head
from headwise.support.terminal import printable
from headwise.viewer.axes import Axis
from headwise.viewer.patterns import Role
from headwise.viewer.scene import DIGITS, NEGATIVE, NOT_A_NUMBER, Map, Scene
from headwise.viewer.scores import Scores

_SCRIPTS = ("data", "paint", "address", "grid", "plot", "heatmap", "lines", "overlay", "snapshot", "main")


def render_page(scene: Scene) -> str:
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(scene.title)).encode("ascii", "xmlcharrefreplace").decode(),
        style=_asset("page.css"),
        # With no "<" in it, no token can end the script element or open a comment.
        data=json.dumps(_describe(scene), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        # Browsers read plain text over twice as fast as a script's.
        weights="".join(f"<p>{_pack_steps(shown.steps)}</p>" for sample in scene.samples for shown in sample),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def render_frame(page: str) -> str:
    """The page in a frame, so that it shares no style or name with a notebook or with other pages."""
    return (
        f'<iframe title="Attention heads" sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px; box-sizing: border-box">'
        "</iframe>"
    )


def _asset(name: str) -> str:
    return files("headwise.viewer").joinpath("assets", name).read_text(encoding="utf-8")


def _describe(scene: Scene) -> dict[str, object]:
    maps = [shown for sample in scene.samples for shown in sample]
    axes = {axis: None for shown in maps for axis in (shown.queries, shown.keys)}
    numbers = {axis: number for number, axis in enumerate(axes)}
    return {
        "notes": scene.notes,
        "predictions": list(map(printable, scene.predictions)),
        "removed": [_describe_head(head) for head in scene.removed],
        "wholeCache": list(map(str, scene.whole_cache)),
        "scores": scene.scores and _describe_scores(scene.scores),
        "digits": DIGITS,
        "notANumber": NOT_A_NUMBER,
        "signBit": NEGATIVE if scene.is_signed else 0,
        "meanings": {name: role.meaning for shown in maps for name, role in scene.roles_of(shown).items()},
        "roles": {str(head): _describe_roles(roles) for head, roles in scene.roles.items()},
        "axes": [_describe_axis(axis) for axis in axes],
        "samples": [[_describe_map(shown, numbers) for shown in sample] for sample in scene.samples],
    }


def _describe_head(head: Head) -> dict[str, object]:
    return {"name": str(head), "stack": head.stack, "layer": head.layer, "head": head.index}


def _describe_scores(scores: Scores) -> dict[str, object]:
    values = {str(head): value for head, value in scores.values.items()}
    return {"label": printable(scores.label), "reach": scores.reach, "signed": scores.is_signed, "values": values}


def _describe_roles(roles: dict[str, Role]) -> dict[str, object]:
    return {
        name: {"score": _rounded(role.score), "chance": _rounded(role.chance), "held": role.held}
        for name, role in roles.items()
    }


def _describe_axis(axis: Axis) -> dict[str, object]:
    described: dict[str, object] = {"tokens": axis.tokens, "labels": axis.labels, "second": axis.second}
    if axis.predicts:
        described["predicts"] = True
    if picture := axis.picture:
        described["picture"] = {
            "height": picture.pixels.shape[0],
            "width": picture.pixels.shape[1],
            "rows": picture.rows,
            "columns": picture.columns,
            "first": picture.first,
            "pixels": _pack(picture.pixels.tobytes(), zlib.Z_DEFAULT_STRATEGY),
        }
    return described


def _describe_map(shown: Map, axes: dict[Axis, int]) -> dict[str, object]:
    return {
        **_describe_head(shown.head),
        "queries": axes[shown.queries],
        "keys": axes[shown.keys],
        "measures": {name: _rounded(value) for name, value in shown.measures.items()},
        "patterns": _describe_roles(shown.patterns),
    }


def _pack_steps(steps: np.ndarray) -> str:
    # All the low bytes, then all the high ones, which are mostly zero. Weights hold runs but no repeated
    # strings, so run-length matching is both the smallest and the fastest.
    planes = np.stack([steps & 0xFF, steps >> 8]).astype(np.uint8)
    return _pack(planes.tobytes(), zlib.Z_RLE)


def _pack(data: bytes, strategy: int) -> str:
    compressor = zlib.compressobj(strategy=strategy)
    return base64.b64encode(compressor.compress(data) + compressor.flush()).decode()


def _rounded(value: float) -> float | None:
    return round(value, DIGITS) if np.isfinite(value) else None
