"""The settings of `MultiHeadAttention` and the checks on its inputs, shared by every framework."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from headwise.masks.kinds import Mask
from headwise.masks.shapes import Numbers, Offset, check_number, check_probability, check_softcap, is_integer

NORM_EPS = 1e-6


class LayerSettings:
    """A base of the torch and MLX layers. They set `alibi` and `score_weight`, which may be their own arrays."""

    alibi: Any
    score_weight: Any
    kv_index: tuple[int, ...] | None  # each head's key-value head, where removal has left groups of unequal size
    qk_norm: str | None = None  # these two defaults serve pickles that lack them
    gated = False

    def _set_widths(
        self,
        dim: int,
        num_heads: int,
        query_dim: int | None,
        key_dim: int | None,
        value_dim: int | None,
        head_dim: int | None,
        value_head_dim: int | None,
        num_kv_heads: int | None,
    ) -> None:
        """Each None is replaced by its default."""
        self.dim, self.num_heads = dim, num_heads = check_count(dim, "dim"), check_count(num_heads, "num_heads")
        if head_dim is None and dim % num_heads:
            raise ValueError(f"dim {dim} does not divide into {num_heads} heads: pass head_dim to set their size")
        self.query_dim = _count_or(query_dim, "query_dim", dim)
        self.key_dim = _count_or(key_dim, "key_dim", self.query_dim)
        self.value_dim = _count_or(value_dim, "value_dim", self.key_dim)
        self.head_dim = _count_or(head_dim, "head_dim", dim // num_heads)
        self.value_head_dim = _count_or(value_head_dim, "value_head_dim", self.head_dim)
        self.num_kv_heads = _count_or(num_kv_heads, "num_kv_heads", num_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_heads must be a multiple of num_kv_heads; got {num_heads} and {self.num_kv_heads}")

    def _set_scoring(self, scoring: str, scale: float | None, softcap: float | None, alibi: Numbers | None) -> None:
        if scoring not in ("dot", "additive"):
            raise ValueError(f'scoring must be "dot" or "additive"; got {scoring!r}')
        if scoring == "additive" and not (scale is None and softcap is None and alibi is None):
            raise ValueError('scale, softcap and alibi need scoring="dot": additive scores take none of them')
        self.scoring = scoring
        self.scale = None if scale is None else check_number(scale, "scale")
        self.softcap = None if softcap is None else check_softcap(softcap)

    def _set_extras(self, qk_norm: str | None, gated: bool) -> None:
        if qk_norm not in (None, "rms", "layer"):
            raise ValueError(f'qk_norm must be "rms", "layer" or None; got {qk_norm!r}')
        if not isinstance(gated, bool):
            raise TypeError(f"gated must be True or False; got {gated!r}")
        self.qk_norm, self.gated = qk_norm, gated

    def _set_dropout(self, dropout: float, output_dropout: float) -> None:
        self.dropout = check_probability(dropout, "dropout")
        self.output_dropout = check_probability(output_dropout, "output_dropout")

    def _kv_heads_of(self, kept: Sequence[int]) -> list[int]:
        """The key-value head of each of these heads."""
        index = getattr(self, "kv_index", None)
        return [index[at] if index else at // (self.num_heads // self.num_kv_heads) for at in kept]

    def _keep_heads(self, kept: Sequence[int]) -> None:
        """Count only the heads at these positions. The caller cuts the arrays."""
        groups = self._kv_heads_of(kept)
        used = sorted(set(groups))
        if isinstance(self.alibi, tuple):
            self.alibi = tuple(self.alibi[at] for at in kept)
        self.num_heads, self.num_kv_heads = len(kept), len(used)
        self.kv_index = tuple(map(used.index, groups)) if len(set(Counter(groups).values())) > 1 else None

    def _score_options(self, score_bias: Numbers | None, offset: Offset) -> dict[str, Any]:
        """The keywords for `attention` or `additive_attention`, and for `attention_weights`."""
        if self.scoring == "additive":
            if score_bias is not None:
                raise ValueError('score_bias needs scoring="dot": additive scores take a mask only')
            return {"offset": offset, "w": self.score_weight}
        return {
            "offset": offset,
            "score_bias": score_bias,
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi": self.alibi,
        }


def check_slopes(alibi: Numbers, heads: int) -> tuple[float, ...]:
    """Constant slopes stay Python numbers, so that casting the layer or building it on the meta device keeps them."""
    slopes = alibi.tolist() if hasattr(alibi, "tolist") else alibi
    if not isinstance(slopes, list | tuple):
        raise TypeError(f"alibi takes a slope for each head, such as 2 ** (-8 * (h + 1) / num_heads); got {alibi!r}")
    if len(slopes) != heads:
        raise ValueError(f"expected {heads} alibi slopes, one for each head; got {len(slopes)}")
    return tuple(check_number(slope, "an alibi slope") for slope in slopes)


def check_inputs_agree(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> None:
    """Check the shapes of a layer's inputs against each other, so that an error shows those and not the heads'."""
    if not len(query) == len(key) == len(value) or key[-2] != value[-2]:
        raise ValueError(
            "expected query, key and value with the same batch axes, and as many values as keys; "
            f"got {list(query)}, {list(key)} and {list(value)}"
        )


def not_an_array(value: object, name: str, expected: str) -> TypeError:
    cure = ". Pass a mask by keyword, as mask=" if isinstance(value, Mask) else ""
    return TypeError(f"{name} must be {expected}; got {'a mask' if cure else type(value).__name__}{cure}")


def check_count(value: object, name: str) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an int; got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    return int(value)


def _count_or(value: object, name: str, default: int) -> int:
    return default if value is None else check_count(value, name)
