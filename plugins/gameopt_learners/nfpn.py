"""Nash fixed point networks: Heaton, McKenzie, Li, Wu Fung, Osher and Yin, arXiv:2106.00906."""

import copy
import math
import time
from pathlib import Path
from typing import Any, get_args

import attrs
import torch
from attrs.validators import ge, gt, lt, optional
from torch import Tensor, nn

from gameopt import ConstraintSet, Learner, Model, Operator, Solver, registry
from gameopt.files import check_writable
from gameopt.fingerprints import compute_fingerprint
from gameopt.gradients import Method
from gameopt.openmp import SizeRecorder, limit_threads, record_batch
from gameopt.settings import make_unknown_name_error
from gameopt.training import Minibatch, TrainingConfig, compute_squared_error
from gameopt_learners.adam import OneCycleAdam
from gameopt_learners.checkpoints import Checkpoint, LegacyKey
from gameopt_learners.run import TrainingRun

_PROBE_SIZE = 16


@attrs.frozen(kw_only=True)
class NFPN(Learner):
    """Trains an operator F so that the equilibria of its game match the observed ones.

    A setting that is None comes from the operator's `recipe`, or from the feasible set.
    """

    seed: int = attrs.field(default=0, validator=ge(0))
    solver: str | Solver[Any] | None = None
    """The solver during training."""
    operator: str | nn.Module | None = attrs.field(default=None)
    """A registered name, or a batched module of (x, d), of which a copy is trained."""
    gradient: Method | None = attrs.field(default=None)
    epochs: int | None = attrs.field(default=None, validator=optional(ge(0)))
    batch_size: int | None = attrs.field(default=None, validator=optional(ge(1)))
    learning_rate: float | None = attrs.field(default=None, validator=optional(gt(0)))
    validation: float = attrs.field(default=0.1, validator=[ge(0), lt(1)])
    """The fraction of the samples that is held out to select the best epoch."""
    time_budget: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """Seconds after which training stops with the best model so far."""
    checkpoint: Path | None = attrs.field(default=None, converter=attrs.converters.optional(Path))
    """A file written after each epoch. If it exists, training resumes from it."""

    @operator.validator
    def _check_operator(self, _: object, operator: object) -> None:
        if not isinstance(operator, str | nn.Module | None):
            raise ValueError(f"operator must be a registered name or an nn.Module: {operator!r}")

    @gradient.validator
    def _check_gradient(self, _: object, method: str | None) -> None:
        if method is not None and method not in get_args(Method.__value__):
            raise make_unknown_name_error("gradient", method, get_args(Method.__value__))

    @limit_threads()
    def train(self, feasible_set: ConstraintSet, contexts: Tensor, equilibria: Tensor) -> Model:
        if feasible_set.batch_shape:
            raise ValueError(
                f"the feasible set is a batch of shape {feasible_set.batch_shape}: give what "
                "differs among the samples, such as demand, as a function of the context"
            )
        if self.checkpoint is not None:
            check_writable(self.checkpoint)
        deadline = time.monotonic() + (self.time_budget or math.inf)
        contexts, equilibria = contexts.detach(), equilibria.detach()
        record_batch(equilibria)
        order = torch.randperm(len(contexts), generator=torch.Generator().manual_seed(self.seed))
        validation_count = int(self.validation * len(order))
        validation_rows, rows = order[:validation_count], order[validation_count:]

        operator = self._make_operator(feasible_set, contexts, equilibria, rows)
        hooks = operator if isinstance(operator, Operator) else None
        config = self._apply_overrides(hooks.recipe(len(rows)) if hooks else TrainingConfig())
        loss = hooks.misfit if hooks else compute_squared_error
        game = feasible_set.game_for(operator, contexts.shape[-1])

        def make_minibatches(rows: Tensor, size: int) -> list[Minibatch]:
            parts = rows.tensor_split(math.ceil(len(rows) / size))
            return [Minibatch(game, self.solver, config, contexts[p], equilibria[p]) for p in parts]

        training = make_minibatches(rows, config.batch_size)
        validation = make_minibatches(validation_rows if validation_count else rows, len(order))
        trainer = hooks.trainer(training, config) if hooks else None
        trainer = trainer or OneCycleAdam(operator, loss, training, config, self.seed)

        checkpoint = self._make_checkpoint(feasible_set, contexts, equilibria, config, operator)
        run = TrainingRun(operator, trainer, loss, training, validation, config)
        run.train(checkpoint, deadline)
        if hooks:
            with torch.no_grad():
                hooks.finalize([*training, *validation] if validation_count else training)
        operator.requires_grad_(False)
        results: dict[str, Any] = {
            "history": tuple(run.history),
            "validation_rows": validation_rows,
        }
        return Model(feasible_set, operator, contexts.shape[-1], **results)

    def retrain(self, feasible_set: ConstraintSet, contexts: Tensor, equilibria: Tensor) -> Model:
        return attrs.evolve(self, checkpoint=None).train(feasible_set, contexts, equilibria)

    def _make_checkpoint(
        self,
        feasible_set: ConstraintSet,
        contexts: Tensor,
        equilibria: Tensor,
        config: TrainingConfig,
        operator: nn.Module,
    ) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        settings = self.seed, int(self.validation * len(contexts))
        # A prepared operator's values depend on rounding, so it counts by what it was built from.
        template = self.operator if isinstance(self.operator, nn.Module) else None
        model = type(operator), template, isinstance(operator, Operator) and operator.settings()
        data = contexts, equilibria, feasible_set.at(contexts)
        fingerprint = compute_fingerprint(settings, self.solver, config, model, data)
        solver = self.solver if isinstance(self.solver, str) else type(self.solver).__name__
        tensors = [contexts, equilibria, *feasible_set.tensors]
        probe = equilibria[:_PROBE_SIZE].nan_to_num(), contexts[:_PROBE_SIZE]
        legacy_key = LegacyKey(*settings, solver, config, tensors)
        return Checkpoint(self.checkpoint, fingerprint, legacy_key, probe)

    def _make_operator(
        self, feasible_set: ConstraintSet, contexts: Tensor, equilibria: Tensor, rows: Tensor
    ) -> nn.Module:
        context_dim = contexts.shape[-1]
        # torch's layers draw their initial weights from the global generator.
        with torch.random.fork_rng(devices=[]), torch.no_grad(), SizeRecorder():
            torch.default_generator.manual_seed(self.seed)
            operator: nn.Module
            if self.operator is None:
                operator = feasible_set.trainable_operator(context_dim)
                if isinstance(operator, Operator):
                    kept = rows.sort().values
                    operator = operator.specialize(feasible_set, contexts[kept], equilibria[kept])
            elif isinstance(self.operator, str):
                sizes = {"dim": feasible_set.dim, "context_dim": context_dim}
                operator = registry.make("operator", self.operator, **sizes)
            else:
                operator = copy.deepcopy(self.operator)
            # A solver needs the same F at every step, so dropout and batch statistics stay off.
            operator.to(contexts).eval()
            if isinstance(operator, Operator):
                operator.prepare(feasible_set, contexts[rows], equilibria[rows])
        return operator

    def _apply_overrides(self, config: TrainingConfig) -> TrainingConfig:
        names = ("gradient", "epochs", "batch_size", "learning_rate")
        overrides = {name: value for name in names if (value := getattr(self, name)) is not None}
        return attrs.evolve(config, **overrides)
