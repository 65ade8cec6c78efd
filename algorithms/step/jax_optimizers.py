"""Making an Optax transformation from a function, and finding out how it wants to be called."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import optax

from algoray.algorithms.step.arguments import ADAMW_DEFAULTS, OptimizerCall, values_in_effect
from algoray.algorithms.step.jax_averaging import states_of_kind
from algoray.algorithms.step.jax_rates import ScheduledRate
from algoray.algorithms.step.recipe import share_of_peak, without_schedule
from algoray.algorithms.step.refusal import RefusalError, failure_text
from algoray.algorithms.step.roles import weight_roles

_EXTRA_ARGUMENTS = ("value", "grad", "value_fn", "obj_fn", "grad_fn")


def leaf_name(path: Any) -> str:
    return "/".join(str(part.key) for part in path)


class OptaxCaller:
    """Calls the user's function in each step, with that step's rate.

    It tries the ways of doing so on shapes alone, so nothing is computed or changed.
    """

    def __init__(self, make: Any, point: Mapping[str, Any], workload: Any, params: Any) -> None:
        self._make, self._step_hint = make, workload.step_hint
        call = OptimizerCall(make, point, takes_parameters=False)
        self._keywords, self.peak = call.keywords, call.peak
        self._names = jax.tree.map_with_path(lambda path, _: leaf_name(path), params)
        self._roles = _roles_tree(workload, params, self._names)
        self.recipe = call.recipe()
        self._mask = self._decay_mask(call)
        self._adamw = ADAMW_DEFAULTS | call.for_adamw
        is_matrix = jax.tree.map(lambda r, w: r == "hidden" and w.ndim == 2, self._roles, params)
        self._labels = jax.tree.map(lambda chosen: "matrix" if chosen else "rest", is_matrix)
        self.note: str | None = None
        self._extras = list(_EXTRA_ARGUMENTS)
        # How the rate is given: as a traced "number", as a "schedule", or always as its "peak".
        self._form = "peak"
        self._rate_leaves: list[int] = []
        self._find_calling_habit(call, params)
        outline = jax.eval_shape(self.init, params)
        if states_of_kind(outline, optax.contrib.ScheduleFreeState) and self.recipe["schedule"]:
            self.recipe = call.recipe(is_schedule_free=True)
        own = call.in_effect(workload, self._at(1.0))
        own = {n: v for n, v in own.items() if not (n.endswith("mask") and v in (None, True))}
        adamw: dict[str, Any] = self._adamw if self.note else {}
        self.in_effect = values_in_effect(workload, self.recipe, own, adamw)

    def _decay_mask(self, call: OptimizerCall) -> dict[str, Any]:
        if not (exempt := self.recipe["no_decay"]):
            return {}
        for name in ("weight_decay_mask", "mask"):
            if name in call.defaults:
                return {name: jax.tree.map(lambda role: role not in exempt, self._roles)}
        raise RefusalError(
            f"Nothing takes the hyperparameter no_decay, since {call.name} has no `mask`. Leave "
            "it out, or take one and pass it on:\n\n    def mine(learning_rate, mask=None):\n"
            "        return optax.adamw(learning_rate, mask=mask)"
        )

    def _at(self, share: Any) -> Any:
        """Return the transformation at this share of the peak rate."""
        peak = self.peak
        rate: Any = peak
        if peak is not None and self._form == "number":
            rate = peak * share
        elif peak is not None and self._form == "schedule":

            def schedule(count: Any) -> Any:
                return peak * share_of_peak(self.recipe, count, self._step_hint, jnp)

            rate = ScheduledRate(peak, peak * share, schedule)
        keywords = self._keywords(rate, self._roles, self._names, self._step_hint)
        made = self._make(**keywords, **self._mask)
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise RefusalError(
                f"The optimizer gave {type(made).__name__}, and cannot be called as one of Optax. "
                "Return one transformation, and check --framework. Several are joined like this:"
                "\n\n    def mine(roles, learning_rate):\n        labels = jax.tree.map(lambda "
                'role: role == "hidden", roles)\n        return optax.partition({True: ..., False: '
                "...}, labels)"
            )
        if self.note is None:
            return made
        rate, decay = self._adamw["adamw_learning_rate"], self._adamw["adamw_weight_decay"]
        mask = next(iter(self._mask.values()), None)
        adamw = optax.adamw(rate * share, weight_decay=decay, mask=mask)
        return optax.multi_transform({"matrix": made, "rest": adamw}, self._labels)

    def _find_calling_habit(self, call: OptimizerCall, params: Any) -> None:
        labels = jax.tree.leaves(self._labels)
        may_split = set(labels) == {"matrix", "rest"} and "roles" not in call.offered
        if call.for_adamw and not may_split:
            raise RefusalError(
                f"Nothing takes {', '.join(call.for_adamw)}: AdamW joins only an optimizer that is "
                "given the hidden matrices alone. Leave that out."
            )
        if call.for_adamw:
            reason = "you gave AdamW's hyperparameters"
            self.note = call.note_on_adamw(labels.count("rest"), reason)
        if (error := self._find_form(call, params)) is None:
            return
        if may_split and self.note is None:
            reason = f"it failed on them with {failure_text(error)}"
            self.note = call.note_on_adamw(labels.count("rest"), reason)
            if self._find_form(call, params) is None:
                return
        raise RefusalError(
            f"The optimizer {call.name} cannot be called: {failure_text(error)}. Its learning rate "
            "changes in each step, so it is tried as a traced number and as a schedule, and must "
            "not become a Python float. Check its hyperparameters and --framework, or name a "
            f"function of your own that calls it as it expects:\n\n{call.example()}"
        )

    def _find_form(self, call: OptimizerCall, params: Any) -> Exception | None:
        """Choose how the rate is given, or return the error that tells best why none works."""
        self._form = "peak"
        fixed_error = self._error_in_a_step(params)
        if self.peak is None:
            without_schedule(self.recipe, call.for_step, f"{call.name} is given no rate")
            return fixed_error
        is_own = fixed_error is None and _has_schedule(jax.eval_shape(self.init, params))
        # A schedule that is asked for multiplies the optimizer's own.
        if is_own and "schedule" not in call.for_step:
            without_schedule(self.recipe, call.for_step, f"{call.name} has a schedule of its own")
            return None
        self._form = "number"
        if (number_error := self._error_in_a_step(params)) is None:
            if not self._follows_rate_in_state(params):
                self._form, self._rate_leaves = "peak", []
                without_schedule(self.recipe, call.for_step, f"{call.name} adapts its own rate")
            return None
        self._form = "schedule"
        if self._error_in_a_step(params) is None:
            return None
        if fixed_error is None and self.recipe["schedule"] == "constant":
            self._form = "peak"
            if not self.recipe["warmup_factor"]:
                return None
        return fixed_error or number_error

    def _error_in_a_step(self, params: Any) -> Exception | None:
        def step(params: Any, share: Any) -> Any:
            def loss_at(point: Any) -> Any:
                return sum(jnp.sum(w * w) for w in jax.tree.leaves(point))

            state = self.init(params, share)
            return self.update(state, params, params, share, loss_at(params), params, loss_at)

        while True:
            try:
                jax.eval_shape(step, params, numpy.float32(1))
            except RefusalError:
                raise
            except Exception as error:
                unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                if not (unknown and unknown[1] in self._extras):
                    return error
                self._extras.remove(unknown[1])
            else:
                return None

    def _follows_rate_in_state(self, params: Any) -> bool:
        """Find where the state keeps the rate, and say whether a step leaves it as it is."""
        of_weights = tuple(jax.tree.leaves(self._names))

        def may_be_rate(path: Any, leaf: Any) -> bool:
            # The state of a scalar weight, such as Rprop's step size, is not the rate.
            keys = "/".join(str(getattr(part, "key", "")) for part in path)
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            return leaf.shape == () and is_float and not keys.endswith(of_weights)

        outline = jax.tree.leaves_with_path(jax.eval_shape(self.init, params)["optimizer"])
        scalars = [index for index, found in enumerate(outline) if may_be_rate(*found)]
        if not scalars:
            return True

        @jax.jit
        def first_values(params: Any, share: Any) -> Any:
            leaves = jax.tree.leaves(self.init(params, share)["optimizer"])
            return jnp.stack([jnp.float32(leaves[index]) for index in scalars])

        whole, half = (numpy.asarray(first_values(params, numpy.float32(s))) for s in (1, 0.5))
        differs = (whole != half) & ~numpy.isnan(whole)
        leaves = [index for index, is_rate in zip(scalars, differs, strict=True) if is_rate]
        unchanged: list[bool] = []

        def step(state: Any, params: Any, share: Any) -> None:
            new, _ = self.update(state, params, params, share, share, params, lambda _: share)
            old_leaves, new_leaves = (jax.tree.leaves(s["optimizer"]) for s in (state, new))
            unchanged.extend(old_leaves[index] is new_leaves[index] for index in leaves)

        if leaves:
            one = numpy.float32(1)
            jax.eval_shape(step, jax.eval_shape(self.init, params, one), params, one)
        self._rate_leaves = leaves
        return all(unchanged)

    def init(self, params: Any, share: Any = 1.0) -> dict[str, Any]:
        made = self._at(share)
        state = made.init(params)
        if not states_of_kind(state, optax.LookaheadState):
            return {"optimizer": state}
        return {"optimizer": made.init(optax.LookaheadParams.init_synced(params)), "slow": params}

    def gradient_point(self, state: Mapping[str, Any], params: Any, share: Any) -> Any:
        """Return where the gradient is taken; a transformation may say so in `gradient_point`."""
        find = getattr(self._at(share), "gradient_point", None)
        return find(state["optimizer"], params) if find else params

    def update(
        self,
        state: Mapping[str, Any],
        params: Any,
        grads: Any,
        share: Any,
        loss: Any,
        raw_grads: Any,
        loss_at: Callable[[Any], Any],
    ) -> tuple[dict[str, Any], Any]:
        """Return the new state and the new weights."""
        made, inner = self._at(share), state["optimizer"]
        if self._rate_leaves:
            leaves, structure = jax.tree.flatten(inner)
            fresh = jax.tree.leaves(self.init(params, share)["optimizer"])
            for index in self._rate_leaves:
                leaves[index] = fresh[index]
            inner = jax.tree.unflatten(structure, leaves)

        # A line search hands this function every extra argument that it does not know itself.
        def value_fn(point: Any, obj_fn: Any = None, grad_fn: Any = None) -> Any:
            return loss_at(point)

        def grad_fn(point: Any, _: Any = None) -> Any:
            return jax.grad(loss_at)(point)

        offers = (loss, raw_grads, value_fn, value_fn, grad_fn)
        extras = dict(zip(_EXTRA_ARGUMENTS, offers, strict=True))
        extras = {name: extras[name] for name in self._extras}
        held = optax.LookaheadParams(params, state["slow"]) if "slow" in state else params
        updates, inner = made.update(grads, inner, held, **extras)
        held = optax.apply_updates(held, updates)
        if "slow" in state:
            return {**state, "optimizer": inner, "slow": held.slow}, held.fast
        return {**state, "optimizer": inner}, held


def _has_schedule(state: Any) -> bool:
    injected = states_of_kind(state, optax.InjectStatefulHyperparamsState)
    return bool(states_of_kind(state, optax.ScaleByScheduleState)) or any(
        "learning_rate" in part.hyperparams_states for part in injected
    )


def _roles_tree(workload: Any, params: Any, names: Any) -> Any:
    shapes = {leaf_name(path): w.shape for path, w in jax.tree.leaves_with_path(params)}
    # The official runner writes the keys of this tree in lower case.
    typed = jax.tree.leaves_with_path(workload.model_params_types)
    kinds = {leaf_name(path).lower(): kind.name for path, kind in typed}
    roles = weight_roles(workload, shapes, {name: kinds[name.lower()] for name in shapes})
    return jax.tree.map(roles.__getitem__, names)
