"""The least squares of one output projection.

With z a token's head outputs and then a 1, the projection is a matrix [width, len(z)] whose last column is the bias.
A Gram matrix is the sum of z z^T over tokens, each weighted by how much the model's output depends on it.
"""

import torch
from torch import Tensor, nn

from headwise.models.structure import Site

_RIDGE = 0.03  # of each feature's variance; results hardly change from 0.01 to 0.2


class Projection:
    """Stands in for removal while heads are being chosen: a head that is not kept has columns of zero."""

    def __init__(self, site: Site, repairs: bool = True) -> None:
        self.site, self.repairs = site, repairs
        self.kept = [True] * len(site.heads)
        weight, bias = site.output.weight, site.output.bias
        whole = torch.cat([weight, weight.new_zeros(len(weight), 1) if bias is None else bias[:, None]], 1)
        self.original = whole.to(torch.promote_types(whole.dtype, torch.float32))
        self.matrix = self.original
        for parameter in site.output.parameters():
            parameter.data = parameter.data.clone()  # they were shared with the user's model

    @property
    def columns(self) -> Tensor:
        """Which columns are free. A projection with no bias gains none, so that its state dict keeps its keys."""
        kept = [keep for keep in self.kept for _ in range(self.site.head_size)]
        return torch.tensor([*kept, self.site.output.bias is not None], device=self.original.device)

    def use(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.site.output.write(matrix[:, :-1], self._bias)

    def kept_part(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias for a model that has really lost the heads."""
        return self.matrix[:, :-1][:, self.columns[:-1]], self._bias

    @property
    def _bias(self) -> Tensor | None:
        return None if self.site.output.bias is None else self.matrix[:, -1]

    def features(self, inputs: Tensor) -> Tensor:
        return nn.functional.pad(inputs.to(self.original.dtype), (0, 1), value=1.0)

    def cut(self) -> Tensor:
        """The matrix with no repair."""
        return self.original * self.columns

    def refit(self, gram: Tensor) -> Tensor:
        """The matrix in which the kept heads imitate the lost ones as well as they can."""
        if all(self.kept) or not self.repairs:
            return self.cut()
        return self.improved(self.cut(), gram, gram @ (self.original - self.cut()).T, _RIDGE)

    def improved(self, matrix: Tensor, gram: Tensor, errors: Tensor, ridge: float) -> Tensor:
        """`matrix` after a ridge regression on its error; `errors` is the weighted sum of z error^T."""
        free = self.columns
        result = matrix.clone()
        result[:, free] += torch.linalg.solve(_damped(gram, free, ridge), errors[free]).T
        return result

    def costs(self, grams: Tensor, curvature: Tensor) -> list[float]:
        """For each head, the harm of what the others could not make up for; infinite if it has gone.

        This is the saliency of optimal brain surgeon. The stand-in for a head is fitted on one of the two `grams` and
        judged on the other, since with few tokens a head can seem easy to imitate. `curvature` is the sum of g g^T over
        the gradients at the projection's output.
        """
        heads, size, free = sum(self.kept), self.site.head_size, self.columns
        if not heads:
            return [torch.inf] * len(self.kept)

        def by_head(rows: Tensor) -> Tensor:
            return rows[: heads * size].unflatten(0, (heads, size))

        weights = by_head(self.matrix[:, free].T)
        harm = (weights @ curvature) @ weights.mT
        total = harm.new_zeros(heads)
        for fitted, judged in (grams, grams.flip(0)):
            damped = _damped(fitted, free, _RIDGE)
            inverse = torch.linalg.inv(damped) if self.repairs else torch.ones_like(damped[0]).diag()
            own = by_head(inverse)[..., : heads * size].unflatten(2, (heads, size)).diagonal(0, 0, 2).permute(2, 0, 1)
            leftover = torch.linalg.solve(own, by_head(inverse))  # takes z to what the others miss of each head
            total += ((leftover @ judged[free][:, free]) @ leftover.mT * harm).sum((1, 2))
        found = iter((total / grams[:, -1, -1].sum().clamp(min=1e-30)).tolist())
        return [next(found) if keep else torch.inf for keep in self.kept]


def _damped(gram: Tensor, free: Tensor, ridge: float) -> Tensor:
    """The free part of `gram`, with a ridge on all but the bias, and enough on everything to be solved."""
    weight = gram[-1, -1]
    if not weight > 0:  # nothing depends on this projection
        return torch.eye(int(free.sum()), dtype=gram.dtype, device=gram.device)
    variances = (gram.diagonal() - gram[-1] * (gram[-1] / weight)).clamp(min=0)
    damping = ridge * variances + 1e-5 * gram.diagonal() + 1e-12 * weight
    return (gram + damping.diag())[free][:, free]
