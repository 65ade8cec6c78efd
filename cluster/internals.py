"""All that algoray uses of Ray's private parts, each for want of a public way."""

import importlib
import logging
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from algoray.runner.errors import UsageError
from algoray.runner.system.patches import patched

# Without these a local Ray starts seconds sooner. The first holds the code that reports usage and
# asks the clouds' metadata addresses where it is; the others scale a cluster and pass on logs.
_UNWANTED = ("start_api_server", "start_monitor", "start_log_monitor")


def _find(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


@contextmanager
def kept_local() -> Iterator[None]:
    """Keep a Ray that is started within the block on loopback, and away from other hosts."""
    try:
        node = _find("ray._private.node", "Node")
        constants = _find("ray._private", "ray_constants")
        tokens = _find("ray._raylet", "AuthenticationTokenLoader.instance")()
        operator.attrgetter(*_UNWANTED)(node)
        operator.attrgetter("ENABLE_RAY_CLUSTER")(constants)
        forget_token = tokens.reset_cache
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"algoray cannot keep Ray {ray.__version__} from contacting other hosts ({error}), so "
            "it starts no local Ray. Install Ray 2.59 to 2.61, or use --in-process or --address."
        ) from None
    with ExitStack() as stack:
        # Ray read both from the environment, which may have been before we set it.
        stack.enter_context(patched(constants, "ENABLE_RAY_CLUSTER", False))
        forget_token()
        stack.callback(forget_token)
        for starter in _UNWANTED:
            stack.enter_context(patched(node, starter, lambda *_, **__: None))
        yield


@contextmanager
def notices_logged() -> Iterator[None]:
    """Log what the cluster sends, such as word of a dead worker, which Ray would print."""

    def log(notice: dict[str, Any], ignore_prefix: bool = False) -> None:
        logging.getLogger("ray").warning("\n".join(notice["lines"]))

    with patched(_find("ray._private", "worker"), "print_to_stdstream", log):
        yield


def draining_nodes() -> set[str]:
    """Return the nodes that are about to go; `ray.nodes()` does not tell them from the rest."""
    return set(_find("ray._private.state", "state").get_draining_nodes())
