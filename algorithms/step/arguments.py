"""From the hyperparameters to an optimizer's arguments, with no name lost on the way."""

import difflib
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from algoray.algorithms.step.recipe import RECIPE_DEFAULTS, check_hyperparameter, read_recipe
from algoray.algorithms.step.refusal import RefusalError

# What an optimizer may ask for by naming it; Ranger21 has its own word for the run's length.
_OFFERED = ("roles", "names", "total_steps", "num_iterations")
# For the AdamW that takes what an optimizer of matrices leaves.
ADAMW_DEFAULTS = {"adamw_learning_rate": 1e-3, "adamw_weight_decay": 0.01}
_NO_DEFAULT = inspect.Parameter.empty


def merged_point(defaults: Mapping[str, Any], hyperparameters: Any) -> dict[str, Any]:
    """Return the defaults, overlaid with the hyperparameters; `lr` becomes `learning_rate`."""
    if hasattr(hyperparameters, "_asdict"):
        hyperparameters = hyperparameters._asdict()
    elif not isinstance(hyperparameters, Mapping):
        hyperparameters = getattr(hyperparameters, "__dict__", {})
    point: dict[str, Any] = {}
    for layer in (defaults, hyperparameters):
        for one, other in (("lr", "learning_rate"), ("beta1", "one_minus_beta1")):
            if one in layer and other in layer:
                raise RefusalError(
                    f"The hyperparameters have both {one} and {other}, which set the same thing. "
                    "Give one of them."
                )
        if "betas" in layer:
            point.pop("beta2", None)
        if {"betas", "beta1", "one_minus_beta1"} & layer.keys():
            point.pop("beta1", None)
            point.pop("one_minus_beta1", None)
        point |= {"learning_rate" if name == "lr" else name: v for name, v in layer.items()}
    return point


def trials_point(
    workload: Any, make: Any, defaults: Mapping[str, Any], hyperparameters: Any
) -> dict[str, Any]:
    """Return the merged point; a runner sees only the hyperparameters, so it is told the rest."""
    point = merged_point(defaults, hyperparameters)
    for name in getattr(workload, "runners_hyperparameters", ()):
        if name in point and name not in inspect.signature(make).parameters:
            del point[name]
    if defaults.get("dropout_rate") is not None and hasattr(workload, "ask_dropout_rate"):
        workload.ask_dropout_rate(point["dropout_rate"])
    return point


def _named_parameters(make: Any, skipped: int) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Return a function's defaults, those that it inherits, and whether it takes any name."""

    def read(function: Any, leading: int) -> tuple[dict[str, Any], bool]:
        found = list(inspect.signature(function).parameters.values())
        named = [p for p in found[leading:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return {p.name: p.default for p in named}, any(p.kind == p.VAR_KEYWORD for p in found)

    own, takes_any = read(make, skipped)
    inherited: dict[str, Any] = {}
    passes_on = takes_any
    constructors = [vars(kind).get("__init__") for kind in getattr(make, "__mro__", ())]
    for constructor in list(filter(inspect.isfunction, constructors))[1:]:
        if passes_on:
            more, passes_on = read(constructor, skipped + 1)
            inherited = {n: v for n, v in more.items() if v is not _NO_DEFAULT} | inherited
    return own, inherited, takes_any


class OptimizerCall:
    """A point, divided between the step and the class or function that makes the optimizer."""

    def __init__(self, make: Any, point: Mapping[str, Any], takes_parameters: bool) -> None:
        self.name = getattr(make, "__name__", type(make).__name__)
        own, inherited, self._takes_any = _named_parameters(make, int(takes_parameters))
        self.defaults = inherited | own
        self._own = own
        self.rate_name = self._find_rate_name("lr" if takes_parameters else "learning_rate")
        # In published optimizers, a length of 0 or -1 turns their own schedule off.
        asked = (name for name in _OFFERED if name in own and own[name] not in (0, -1))
        self.offered = [name for name in asked if name not in point]
        # The optimizer's own argument wins where the step has one of the same name.
        self.for_step: dict[str, Any] = {}
        self.for_adamw: dict[str, Any] = {}
        self.arguments: dict[str, Any] = {}
        self.into_kwargs: list[str] = []
        rest = dict(point)
        self._rate_is_given = "learning_rate" in rest and self.rate_name is not None
        self.peak = self._find_peak(rest)
        self._take_betas(rest)
        for name, value in rest.items():
            self._take(name, value)
        self._require_all()

    def _find_rate_name(self, usual: str) -> str | None:
        for name in ("learning_rate", "lr"):
            if name in self.defaults:
                return name
        for name in ("schedule", "lr_schedule", "learning_rate_fn", "learning_rate_schedule"):
            if self.defaults.get(name) is _NO_DEFAULT and usual == "learning_rate":
                return name
        return usual if self._takes_any else None

    def _find_peak(self, rest: dict[str, Any]) -> float | None:
        if self._rate_is_given:
            check_hyperparameter("learning_rate", peak := rest.pop("learning_rate"))
            return None if peak is None else float(peak)
        if self.rate_name not in self._own:
            return None  # A subclass may hand its parent another default.
        own = self.defaults[self.rate_name]
        if isinstance(own, int | float):
            return float(own)
        # A line search finds the rate itself. Elsewhere None may mean steps that go uphill.
        return None if own is None and "linesearch" in self.defaults else 1e-3

    def _take_betas(self, rest: dict[str, Any]) -> None:
        """Pass the benchmark's names for the betas on under PyTorch's or under Optax's."""
        takes_them_apart = {"b1", "beta1", "one_minus_beta1"} & self.defaults.keys()
        if "betas" in rest and "betas" not in self.defaults and takes_them_apart:
            betas = self._checked_betas(rest.pop("betas"))
            rest.setdefault("beta2", betas[1])
            if "one_minus_beta1" not in rest:
                rest.setdefault("beta1", betas[0])
        for name in ("beta1", "one_minus_beta1", "beta2"):
            if name in rest and name not in self.defaults:
                check_hyperparameter(name, rest[name])
        if "one_minus_beta1" in self.defaults:
            if "beta1" in rest:
                rest["one_minus_beta1"] = 1 - rest.pop("beta1")
        elif "one_minus_beta1" in rest and {"betas", "b1", "beta1"} & self.defaults.keys():
            rest["beta1"] = 1 - rest.pop("one_minus_beta1")
        for name, short, index in (("beta1", "b1", 0), ("beta2", "b2", 1)):
            if name not in rest or name in self.defaults:
                continue
            if short in self.defaults and short not in rest:
                rest[short] = rest.pop(name)
            elif "betas" in self.defaults:
                usual = self.defaults["betas"]
                betas = rest.get(
                    "betas", usual if isinstance(usual, list | tuple) else (0.9, 0.999)
                )
                rest["betas"] = list(self._checked_betas(betas))
                rest["betas"][index] = rest.pop(name)
        if "betas" in rest:
            rest["betas"] = self._checked_betas(rest["betas"])

    def _checked_betas(self, betas: Any) -> tuple[Any, ...]:
        if not isinstance(betas, list | tuple) or len(betas) < 2:
            raise RefusalError(f"The hyperparameter betas cannot be {betas!r}. Give [0.9, 0.999].")
        return tuple(betas)

    def _take(self, name: str, value: Any) -> None:
        if name in self.defaults and name != self.rate_name:
            self.arguments[name] = value
        elif name in RECIPE_DEFAULTS:
            self.for_step[name] = value
        elif name in ADAMW_DEFAULTS:
            check_hyperparameter(name, value)
            self.for_adamw[name] = value
        elif self._takes_any:
            self.arguments[name] = value
            self.into_kwargs.append(name)
        else:
            own = ["learning_rate" if n == self.rate_name else n for n in self.defaults]
            own = [n for n in own if n not in self.offered]
            near = difflib.get_close_matches(name, [*own, *RECIPE_DEFAULTS], 1)
            hint = f"Did you mean {near[0]}? " if near else "Leave it out. "
            raise RefusalError(
                f"Nothing takes the hyperparameter {name}. {hint}{self.name} takes "
                f"{', '.join(own) or 'none'}; the step takes {', '.join(RECIPE_DEFAULTS)}."
            )

    def _require_all(self) -> None:
        supplied = {*self.arguments, *self.offered, self.rate_name}
        needed = [n for n, value in self._own.items() if value is _NO_DEFAULT and n not in supplied]
        if needed:
            raise RefusalError(
                f"The optimizer {self.name} cannot be called without {', '.join(needed)}. Give a "
                f"number or a text with --set {needed[0]}=VALUE. For anything else, name a "
                f"function of your own that supplies it:\n\n{self.example(f'{needed[0]}=...')}"
            )

    def recipe(self, is_schedule_free: bool = False) -> dict[str, Any]:
        """Return the step's own hyperparameters."""
        defaults: dict[str, Any] = {"schedule": "constant"} if is_schedule_free else {}
        if "warmup_factor" in self.defaults:
            defaults["warmup_factor"] = 0.0  # The optimizer warms up by itself.
        return read_recipe(self.for_step, **defaults)

    def example(self, more: str = "...") -> str:
        """Return the lines of a function that makes this optimizer."""
        if self.rate_name == "learning_rate":
            call = f"{self.name}(learning_rate=learning_rate, {more})"
            return f"    def mine(learning_rate=1e-3):\n        return {call}"
        return f"    def mine(params, lr=1e-3):\n        return {self.name}(params, lr=lr, {more})"

    def note_on_adamw(self, tensors: int, reason: str) -> str:
        rate = (ADAMW_DEFAULTS | self.for_adamw)["adamw_learning_rate"]
        return (
            f"{self.name} takes only the hidden matrices with two axes. AdamW takes the other "
            f"{tensors} tensors, at adamw_learning_rate={rate:g}, since {reason.rstrip('.')}."
        )

    def keywords(self, rate: Any, roles: Any, names: Any, total_steps: int) -> dict[str, Any]:
        """Return all keyword arguments, with this rate."""
        offers = {"roles": roles, "names": names}
        found = {name: offers.get(name, total_steps) for name in self.offered} | self.arguments
        if self.rate_name and (self._rate_is_given or self.peak is not None):
            found[self.rate_name] = rate
        return found

    def in_effect(self, workload: Any, made: Any) -> dict[str, Any]:
        """Return the optimizer's values, defaults included, and warn of any that it dropped."""
        words = set(_words_in(made, set(), 0)) if self.into_kwargs else set()
        dropped = [name for name in self.into_kwargs if name not in words]
        if dropped:
            tell_user(
                workload,
                f"{self.name} took {', '.join(dropped)} into its **kwargs, and shows no trace of "
                "it, so it probably changes nothing. Is it misspelt?",
            )
        if observer := getattr(workload, "observer", None):
            observer.takes_rate = self.rate_name is not None
        values = {**self.defaults, **self.arguments}
        left_out = (*dropped, *self.offered, self.rate_name)
        return {"learning_rate": self.peak} | {n: v for n, v in values.items() if n not in left_out}


def _words_in(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yield the keys, attributes, variables and constants under which an object holds things."""
    if depth > 12 or id(value) in seen or hasattr(value, "shape") or inspect.ismodule(value):
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, dict):
        yield from (key for key in value if isinstance(key, str))
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value)
    elif inspect.isfunction(value):
        code = value.__code__
        yield from (*code.co_freevars, *(c for c in code.co_consts if isinstance(c, str)))
        inner = list(inspect.getclosurevars(value).nonlocals.values())
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        inner = [vars(value), *(vars(kind).get("__init__") for kind in type(value).__mro__)]
    for item in inner:
        yield from _words_in(item, seen, depth + 1)


def tell_user(workload: Any, text: str) -> None:
    """Say something that belongs with the trial's result."""
    getattr(workload, "warn", warnings.warn)(text)


def as_recorded(value: Any) -> Any:
    """Return a hyperparameter's value as JSON can hold it."""
    if isinstance(value, list | tuple):
        return [as_recorded(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int | str | None):
        return value
    text = getattr(value, "__name__", None) or str(value)
    return type(value).__name__ if " at 0x" in text else text


def values_in_effect(workload: Any, *sources: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of these sources together; a later one wins."""
    values = {name: as_recorded(value) for source in sources for name, value in source.items()}
    if values["dropout_rate"] is None:
        values["dropout_rate"] = getattr(workload, "default_dropout_rate", None)
    return values


def report_setup(workload: Any, values: dict[str, Any], note: str | None) -> None:
    """Tell a runner that records them the values in effect, and what was decided for the user."""
    if observer := getattr(workload, "observer", None):
        observer.hyperparameters = values
    if note:
        tell_user(workload, note)
