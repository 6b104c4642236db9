"""The default trainer: Adam with a one-cycle schedule."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gameopt.openmp import limit_threads, record_size
from gameopt.training import Minibatch, Trainer, TrainingConfig, compute_squared_error

_WARMUP_FRACTION = 0.1
_SHORT_RUN_STEPS = 100


class OneCycleAdam(Trainer):
    def __init__(
        self,
        operator: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        minibatches: Sequence[Minibatch],
        config: TrainingConfig,
        seed: int,
    ) -> None:
        self.parameters = [p for p in operator.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError("the operator has no parameter to train")
        self.minibatches, self.config, self.seed = minibatches, config, seed
        # The Jacobian-free gradient is a descent direction only for the squared error.
        self.loss = compute_squared_error if config.gradient in ("jfb", None) else loss
        # A short run would end before the oscillation that a momentum of 0.9 causes has decayed.
        betas = 0.8 if config.epochs * len(minibatches) < _SHORT_RUN_STEPS else 0.9, 0.99
        # The usual eps of 1e-8 would stall training on data in small units.
        self.optimizer = torch.optim.Adam(self.parameters, betas=betas, eps=1e-18, fused=True)

    def run_epoch(self, index: int) -> Iterator[None]:
        count = len(self.minibatches)
        order = np.random.default_rng([self.seed, index]).permutation(count)
        for step, position in enumerate(order, index * count):
            progress = step / (self.config.epochs * count)
            warmup = min(1, 0.1 + 0.9 * progress / _WARMUP_FRACTION)
            rate = self.config.learning_rate * warmup * (1 + math.cos(math.pi * progress)) / 2
            self.optimizer.param_groups[0]["lr"] = rate
            self._step(self.minibatches[position])
            yield

    @limit_threads()
    @torch.enable_grad()
    def _step(self, minibatch: Minibatch) -> None:
        record_size(sum(p.numel() for p in self.parameters))
        x = self._solve(minibatch)
        is_finite = x.isfinite().all(-1)
        if not (is_finite.any() and x.requires_grad):
            return
        loss = self.loss(x[is_finite], minibatch.observed[is_finite]).mean()
        loss.backward(inputs=self.parameters)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if nn.utils.get_total_norm(gradients).isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()

    def _solve(self, minibatch: Minibatch) -> Tensor:
        return minibatch.solve().x

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
