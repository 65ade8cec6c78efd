"""Making a PyTorch optimizer, or several, from a class or a function."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from algoray.algorithms.step.arguments import ADAMW_DEFAULTS, OptimizerCall, tell_user
from algoray.algorithms.step.refusal import RefusalError, failure_text


class OptimizerMaker:
    """Calls the user's class or function with the model's trainable weights."""

    def __init__(
        self,
        make: Any,
        call: OptimizerCall,
        workload: Any,
        model: torch.nn.Module,
        weights: Mapping[str, torch.Tensor],
        roles: Mapping[str, str],
    ) -> None:
        self._make, self._call, self._workload, self._model = make, call, workload, model
        self._weights = list(weights.values())
        self._names = {weight: name for name, weight in weights.items()}
        self._roles = {weight: roles[name] for name, weight in weights.items()}
        self._matrices = [w for w in self._weights if self._roles[w] == "hidden" and w.ndim == 2]
        first = next(iter(inspect.signature(make).parameters), None)
        self._wants_model = first == "model"

    @property
    def may_split(self) -> bool:
        """Whether AdamW could take what the optimizer cannot."""
        has_both = 0 < len(self._matrices) < len(self._weights)
        return has_both and not self._wants_model and "roles" not in self._call.offered

    def _made(self, first: Any) -> list[Any]:
        call = self._call
        keywords = call.keywords(call.peak, self._roles, self._names, self._workload.step_hint)
        made = self._make(first, **keywords)
        if isinstance(made, Mapping):
            return list(made.values())
        return list(made) if isinstance(made, list | tuple) else [made]

    def for_all_weights(self) -> tuple[list[Any], str | None]:
        """Return the optimizers and schedulers, and a note if AdamW had to join them."""
        if self._call.for_adamw:
            return self.for_matrices("you gave AdamW's hyperparameters")
        try:
            return self._made(self._model if self._wants_model else list(self._weights)), None
        except RefusalError:
            raise
        except Exception as error:
            first_error = error
        # The first error is the one that tells the cause.
        with contextlib.suppress(Exception):
            constructor = getattr(getattr(self._make, "__init__", None), "__code__", None)
            if "use_muon" in getattr(constructor, "co_consts", ()):
                return self._with_muon_groups(), None
            if self.may_split:
                return self.for_matrices(f"it refused them: {first_error}")
        raise RefusalError(
            f"The optimizer {self._call.name} cannot be called: {failure_text(first_error)}. Check "
            "its hyperparameters and --framework. If it needs more than a list of parameters, name "
            f"a function of your own that supplies that:\n\n{self._call.example()}"
        ) from None

    def _with_muon_groups(self) -> list[Any]:
        """Serve the Muons that have an AdamW of their own, and want to be told where to use it."""
        hidden = [weight for weight in self._weights if self._roles[weight] == "hidden"]
        rest = [weight for weight in self._weights if self._roles[weight] != "hidden"]
        groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
        made = self._made([group for group in groups if group["params"]])
        tell_user(
            self._workload,
            f"{self._call.name} orthogonalises the hidden matrices, and its own AdamW takes the "
            "other weights.",
        )
        return made

    def for_matrices(self, reason: str) -> tuple[list[Any], str]:
        """Return the optimizer for the hidden matrices with AdamW for the rest, and a note."""
        if not self.may_split:
            raise RefusalError(
                f"Nothing takes {', '.join(self._call.for_adamw)}: AdamW joins only an optimizer "
                "that is given the hidden matrices alone. Leave that out."
            )
        made = self._made(list(self._matrices))
        taken = set(self._matrices)
        rest = [weight for weight in self._weights if weight not in taken]
        settings = ADAMW_DEFAULTS | self._call.for_adamw
        rate, decay = settings["adamw_learning_rate"], settings["adamw_weight_decay"]
        adamw = torch.optim.AdamW(rest, lr=rate, weight_decay=decay)
        return [*made, adamw], self._call.note_on_adamw(len(rest), reason)

    def sorted_out(self, made: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the optimizers, and the schedulers that came with them or are attached."""
        optimizers = [item for item in made if hasattr(item, "param_groups")]
        schedulers = [item for item in made if _is_scheduler(item)]
        if not optimizers or len(optimizers) + len(schedulers) < len(made):
            kinds = ", ".join(type(item).__name__ for item in made)
            raise RefusalError(
                f"The optimizer {self._call.name} cannot be called as one: it gave {kinds}. Return "
                "a torch.optim.Optimizer, or a list of them. Check --framework too."
            )
        for optimizer in optimizers:
            attached = [value for value in vars(optimizer).values() if _is_scheduler(value)]
            schedulers += [value for value in attached if value not in schedulers]
        self._check_schedulers(optimizers, schedulers)
        held = {weight for group in groups_of(optimizers) for weight in group["params"]}
        if left := [name for weight, name in self._names.items() if weight not in held]:
            tell_user(self._workload, f"No optimizer holds, and so none trains: {', '.join(left)}.")
        return optimizers, schedulers

    def _check_schedulers(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        for scheduler in schedulers:
            parameters = list(inspect.signature(scheduler.step).parameters.values())
            if isinstance(scheduler, plateau) or any(p.default is p.empty for p in parameters):
                raise RefusalError(
                    f"The scheduler {type(scheduler).__name__} needs an argument at each step. Use "
                    "one that goes by steps, such as LambdaLR, or write a submission that gives it "
                    "its argument in update_params."
                )
        scheduled = {id(group) for group in groups_of([s.optimizer for s in schedulers])}
        for optimizer in optimizers:
            # This is the mark that a scheduler leaves on its optimizer.
            had_one = hasattr(optimizer.step, "_wrapped_by_lr_sched")
            if (had_one or schedulers) and id(optimizer.param_groups[0]) not in scheduled:
                raise RefusalError(
                    f"{self._call.name} makes a scheduler, but gives none for "
                    f"{type(optimizer).__name__}. Return one beside each optimizer, or none:"
                    "\n\n    return optimizer, scheduler"
                )

    def exempt_from_decay(self, optimizers: list[Any], roles: list[str]) -> None:
        if not any("weight_decay" in group for group in groups_of(optimizers)):
            raise RefusalError(
                f"Nothing takes the hyperparameter no_decay, since {self._call.name} has no "
                "weight_decay in its param_groups. Leave it out."
            )
        for optimizer in optimizers:
            split_groups(optimizer, lambda w: self._roles.get(w) in roles, weight_decay=0.0)


def _is_scheduler(value: Any) -> bool:
    is_stepped = hasattr(value, "step") and hasattr(value, "optimizer")
    return is_stepped and not hasattr(value, "param_groups")


def groups_of(optimizers: list[Any]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def split_groups(optimizer: Any, is_chosen: Callable[[Any], bool], **changes: Any) -> None:
    """Move the chosen weights into groups of their own, with these settings changed."""
    for group in list(optimizer.param_groups):
        chosen = [weight for weight in group["params"] if is_chosen(weight)]
        others = [weight for weight in group["params"] if not is_chosen(weight)]
        if not chosen or not changes.keys() <= group.keys():
            continue
        if others:
            group["params"] = others
            # In place, since an optimizer that wraps another shares this list with it.
            optimizer.param_groups.append({**group, "params": chosen, **changes})
        else:
            group.update(changes)


def takes_second_derivatives(optimizer: Any) -> bool:
    """Say whether the optimizer differentiates its gradients, which may first happen late."""
    if "hessian" in inspect.signature(optimizer.step).parameters:
        return True
    methods = [inspect.unwrap(m) for m in vars(type(optimizer)).values() if inspect.isfunction(m)]
    if (source := getattr(inspect.unwrap(type(optimizer).step), "__globals__", None)) is not None:
        called = {name for method in methods for name in method.__code__.co_names}
        methods += [inspect.unwrap(source[n]) for n in called if inspect.isfunction(source.get(n))]
    return any({"autograd", "grad"} <= set(method.__code__.co_names) for method in methods)


def refuse_unknown_habits(optimizer: Any) -> None:
    """Refuse an optimizer that would run, but not as its authors meant."""
    step_code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    if hasattr(optimizer, "update_hessian") and "update_hessian" not in getattr(
        step_code, "co_names", ()
    ):
        name = type(optimizer).__name__
        raise RefusalError(
            f"{name} expects its training loop to call update_hessian(). Say when, in a subclass "
            f"such as this one, which uses the batch's own gradient:\n\n    class Mine({name}):\n"
            "        def step(self):\n            self.update_hessian()\n            super().step()"
        )


def is_schedule_free(optimizer: Any) -> bool:
    """Say whether it, or a class that it extends, is named or set up as such a one."""
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    if hasattr(optimizer, "eval") and any(name.startswith("SF") for name in names):
        return True
    return "ScheduleFree" in " ".join(names) or "weight_lr_power" in optimizer.param_groups[0]


def reads_rate_of_groups(optimizer: Any, key: str) -> bool:
    """Say whether its methods, or the functions that they call, name the rate's key."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not torch.optim.Optimizer)
    members = (each for kind in kinds for name, each in vars(kind).items() if name != "__init__")
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    methods = list(filter(inspect.isfunction, methods))
    called = [each.__globals__.get(name) for each in methods for name in each.__code__.co_names]
    functions = [*methods, *filter(inspect.isfunction, called)]
    return any(key in function.__code__.co_consts for function in functions)


def other_rate_holders(optimizer: Any, key: str) -> list[dict[str, Any]]:
    """Return its own attributes if they hold the rate, and the groups of optimizers inside it."""
    attributes, own = vars(optimizer), set(map(id, optimizer.param_groups))
    inside = [each for each in attributes.values() if isinstance(each, torch.optim.Optimizer)]
    holders = [group for group in groups_of(inside) if id(group) not in own and key in group]
    return [*holders, attributes] if isinstance(attributes.get(key), float | int) else holders
