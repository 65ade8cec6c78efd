"""An optimizer that is given as the class or function itself, turned into a reference to it."""

import functools
import hashlib
import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle

from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.options.config import cache_home
from algoray.runner.system.credentials import Credentials
from algoray.runner.system.files import write_atomically

LIMIT_BYTES = 4 << 20
_FILE = '''"""{name}, as it was given to algoray from a notebook or a script."""

import pickle

{imports}

{name}, _DEFINED = pickle.loads(
    bytes.fromhex(
{stored}
    )
)
# A checkpoint refers to them by these names.
for _value in _DEFINED:
    _value.__module__ = __name__
    globals().setdefault(_value.__name__, _value)
'''


def reference_to(make: Any) -> str:
    """Return what `--optimizer` would be given; code that has no module is written to a file."""
    if not callable(make):
        raise UsageError(
            f"optimizer cannot be a {type(make).__name__}. Give the class or the function that "
            "makes one, as in optimizer=torch.optim.AdamW, since each trial makes its own."
        )
    if home := _public_home(make):
        return f"{home}.{make.__name__}"
    name = getattr(make.func if isinstance(make, functools.partial) else make, "__name__", "")
    name = name if name.isidentifier() else "optimizer"
    text = _as_file(make, name)
    path = cache_home() / "optimizers" / hashlib.sha256(text.encode()).hexdigest()[:16]
    path.mkdir(parents=True, exist_ok=True)
    write_atomically(path / "notebook.py", text)
    return f"{path / 'notebook.py'}:{name}"


def framework_of(make: Any) -> Framework | None:
    """Return the framework, where the object shows it."""
    make = make.func if isinstance(make, functools.partial) else make
    packages = {kind.__module__.partition(".")[0] for kind in getattr(make, "__mro__", ())}
    return "pytorch" if "torch" in packages else None


def _is_installed(module: str) -> bool:
    package = sys.modules.get(module.partition(".")[0])
    folders = Path(getattr(package, "__file__", None) or "").parts
    is_library = "site-packages" in folders or "dist-packages" in folders
    return is_library or module.partition(".")[0] in {*sys.stdlib_module_names, "algoray"}


def _public_home(make: Any) -> str | None:
    """Return the shortest installed module that has it, such as `torch.optim`."""
    module, name = getattr(make, "__module__", None) or "", getattr(make, "__name__", "")
    parts = module.split(".")
    homes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    found = (home for home in homes if getattr(sys.modules.get(home), name, None) is make)
    return next(found, None) if _is_installed(module) else None


class _SamePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives the same bytes for the same code in any process, so that a trial can be resumed."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, 5)
        self.defined: list[Any] = []
        self.packages: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # A notebook's cells have new file names in each kernel.
            plain = value.replace(co_filename="<notebook>", co_firstlineno=1)
            return self.dispatch_table[types.CodeType](plain)
        if isinstance(value, types.ModuleType):
            self.packages.add(value.__name__.partition(".")[0])
        if not isinstance(value, type | types.FunctionType):
            return super().reducer_override(value)
        recipe = super().reducer_override(value)
        if recipe is NotImplemented:
            self.packages.add((value.__module__ or "").partition(".")[0])
        elif value.__qualname__.isidentifier() and not _is_installed(value.__module__ or ""):
            self.defined.append(value)
        if recipe is not NotImplemented and recipe[0].__name__.startswith("_make_skeleton"):
            # The last but one is a random mark, by which a process would know the class again.
            *first, _, last = recipe[1]
            return recipe[0], (*first, None, last), *recipe[2:]
        return recipe


def _as_file(make: Any, name: str) -> str:
    # Code of the user's own modules goes by value too: it is what they have imported that counts.
    own = [
        module
        for module in list(sys.modules.values())
        if getattr(module, "__file__", None)
        and module.__name__ != "__main__"
        and sys.modules.get(module.__name__) is module
        and not _is_installed(module.__name__)
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        survey = _SamePickler(io.BytesIO())
        survey.dump(make)
        _SamePickler(stream := io.BytesIO()).dump((make, survey.defined))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The optimizer {name} cannot be sent to the workers: {error}. Put it in a file, and "
            f'give optimizer="my_file.py:{name}".'
        ) from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    if len(stored := stream.getvalue()) > LIMIT_BYTES:
        raise UsageError(
            f"The optimizer {name} refers to {len(stored) >> 20} MiB of variables, and the limit "
            f"is {LIMIT_BYTES >> 20} MiB. Let it use no large global, or put it in a file."
        )
    if pieces := Credentials().pieces_of(stored):
        raise UsageError(
            f"The optimizer {name} refers to the value of {pieces[1]}, which every trial would "
            f'store with its code. Read os.environ["{pieces[1]}"] where it is used, and keep it '
            "in no global or default."
        )
    # From these the trial tells its framework.
    frameworks = sorted(survey.packages & {"torch", "jax", "optax"})
    digits = stored.hex()
    lines = (digits[start : start + 88] for start in range(0, len(digits), 88))
    return _FILE.format(
        name=name,
        imports="\n".join(f"import {package}" for package in frameworks),
        stored="\n".join(f'        "{line}"' for line in lines),
    )
