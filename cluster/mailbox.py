"""A command's mailbox on Ray: an actor beside the driver."""

import pickle
from typing import Any

import cloudpickle
import ray

from algoray.runner.errors import WorkerLostError
from algoray.trials.mailbox import Address, MemoryMailbox, Message

_TIMEOUT_S = 60.0


def on_node(node_id: str = "") -> dict[str, Any]:
    """Return the options of a task or actor that holds no CPU, on that node or else on this one."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


class ActorMailbox:
    """Any process may be sent a copy. The actor ends with the last of them, or with its maker."""

    def __init__(self) -> None:
        lasting = {"max_restarts": -1, "max_task_retries": -1}
        self._actor: Any = ray.remote(MemoryMailbox).options(**on_node(), **lasting).remote()

    def send(self, address: Address[Message], message: Message) -> None:
        # As bytes, so that the actor need not import what the messages are made of.
        _answer(self._actor.send.remote(address, cloudpickle.dumps(message)))

    def receive(self, address: Address[Message]) -> list[Message]:
        return list(map(pickle.loads, _answer(self._actor.receive.remote(address))))


def _answer(call: Any) -> Any:
    try:
        return ray.get(call, timeout=_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"Ray is out of reach ({type(error).__name__}).") from None
