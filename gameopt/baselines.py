"""Reference predictors: a constant, a regression and an MLP from context to equilibrium."""

import itertools
import math
from collections.abc import Sequence
from typing import Self

import attrs
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from gameopt import progress
from gameopt.disclosure import MIN_GROUP_SIZE
from gameopt.openmp import limit_threads, record_batch
from gameopt.regression import evaluate_terms, fit_regression
from gameopt.tensors import ArrayLike, as_tensor

_HIDDEN_SIZES = (256, 256)
_BATCH_SIZE = 128
_LEARNING_RATE = 1e-2
_EPOCHS = 200
_MIN_STEPS, _MAX_STEPS = 1000, 8000
_VALIDATION_INTERVAL = 50


@attrs.frozen(eq=False)
class Baselines:
    """Predictors fitted to the training data.

    All predict NaN for a coordinate that was observed in under three rows, which they would copy.
    """

    constant: Tensor
    """Each coordinate's smoothed median."""
    layers: Sequence[Tensor]
    """The MLP's alternating weights and biases, for standardised contexts and equilibria."""
    context_scale: tuple[Tensor, Tensor]
    equilibrium_scale: tuple[Tensor, Tensor]
    regression: tuple[Tensor, Tensor] | None = None
    """The terms, and each coordinate's weights. Model formats 1 and 2 have none."""

    @classmethod
    @limit_threads()
    def fit(cls, contexts: ArrayLike, equilibria: ArrayLike) -> Self:
        """Fit the predictors on the CPU. NaN in `equilibria` marks an unobserved value."""
        d, x = (as_tensor(values).detach().cpu().double() for values in (contexts, equilibria))
        record_batch(x)
        x = x.where((~x.isnan()).sum(0) >= MIN_GROUP_SIZE, math.nan)
        d_mean, d_std = _compute_moments(d)
        d_std = d_std.where(d_std > 0, 1)
        x_mean, x_std = _compute_moments(x)
        inputs, targets = (d - d_mean) / d_std, (x - x_mean) / x_std.where(x_std > 0, 1)
        with torch.inference_mode(False), torch.enable_grad():
            layers = _train_mlp(inputs.float(), targets.float())
        terms, weights = fit_regression(d, x)
        # Exact weights would give the mean of all rows: see `_compute_moments`.
        step = (x_std / 1024).clamp(min=torch.finfo(x.dtype).tiny)
        weights = ((weights / step).round() * step).where(x_std > 0, weights)
        scales = (d_mean, d_std), (x_mean, x_std)
        return cls(_compute_smoothed_median(x), layers, *scales, (terms, weights))

    def predict(self, contexts: ArrayLike) -> dict[str, Tensor]:
        """Return the predictions of "constant", "mlp" and "regression"."""
        d = as_tensor(contexts)
        (d_mean, d_std), (x_mean, x_std) = self.context_scale, self.equilibrium_scale
        outputs = _apply_mlp(self.layers, ((d.cpu() - d_mean) / d_std).float())
        mlp = (x_mean + x_std * outputs).to(d)
        predictions = {"constant": self.constant.to(d).expand_as(mlp), "mlp": mlp}
        if self.regression is not None:
            terms, weights = self.regression
            predictions["regression"] = evaluate_terms(terms, d) @ weights.to(d)
        return predictions


def _compute_smoothed_median(values: Tensor) -> Tensor:
    """Return the mean of each column's central three or four values. A median is a row's value."""
    ranks = torch.arange(len(values))[:, None] - ((~values.isnan()).sum(0) - 1) / 2
    return values.sort(0).values.where(ranks.abs() <= MIN_GROUP_SIZE / 2, math.nan).nanmean(0)


def _compute_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean, rounded to a multiple of the deviation, and that, rounded to a power of 2.

    An operator stores the moments of the rows that it trained on. With the exact moments of all
    rows, subtraction would give the validation rows.
    """
    mean = values.nanmean(0)
    std = (values - mean).square().nanmean(0).sqrt()
    varies, std = std > 1e-12 * mean.abs(), std.log2().round().exp2()
    return ((mean / std).round() * std).where(varies, mean), std.where(varies, 0)


def _apply_mlp(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        inputs = gelu(linear(inputs, weight, bias))
    return linear(inputs, layers[-2], layers[-1])


def _train_mlp(inputs: Tensor, targets: Tensor) -> list[Tensor]:
    """Train by AdamW with a one-cycle schedule, and return the best weights on a 10% holdout."""
    generator = torch.Generator().manual_seed(0)
    layers = []
    for fan_in, fan_out in itertools.pairwise((inputs.shape[1], *_HIDDEN_SIZES, targets.shape[1])):
        weight = torch.randn(fan_out, fan_in, generator=generator, dtype=inputs.dtype)
        layers += [weight / math.sqrt(3 * fan_in), inputs.new_zeros(fan_out)]
    layers = [layer.requires_grad_() for layer in layers]
    mask, targets = (~targets.isnan()).float(), targets.nan_to_num()

    def compute_loss(rows: Tensor) -> Tensor:
        return ((_apply_mlp(layers, inputs[rows]) - targets[rows]) * mask[rows]).square().mean()

    order = torch.randperm(len(inputs), generator=generator)
    validation, training = order[: max(len(order) // 10, 1)], order[len(order) // 10 :]
    steps = min(max(_EPOCHS * len(training) // _BATCH_SIZE, _MIN_STEPS), _MAX_STEPS)
    optimizer = torch.optim.AdamW(layers, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, steps, pct_start=0.1)
    best_layers, min_loss = layers, math.inf
    with progress.track_progress("Fitting the baselines", steps) as advance:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            batch = torch.randperm(len(training), generator=generator)[:_BATCH_SIZE]
            compute_loss(training[batch]).backward()
            optimizer.step()
            schedule.step()
            if step % _VALIDATION_INTERVAL == 0:
                advance(_VALIDATION_INTERVAL)
                if (error := float(compute_loss(validation).detach())) < min_loss:
                    best_layers, min_loss = [layer.detach().clone() for layer in layers], error
    return best_layers
