"""The board of a cluster, kept in its head's key-value store."""

from ray.experimental import internal_kv

_NAMESPACE = b"algoray"


class ClusterBoard:
    def post(self, key: str, text: str) -> None:
        internal_kv._internal_kv_put(key, text, namespace=_NAMESPACE)

    def read(self, key: str) -> str | None:
        stored = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
        return None if stored is None else stored.decode()

    def clear(self, prefix: str) -> None:
        internal_kv._internal_kv_del(prefix.encode(), del_by_prefix=True, namespace=_NAMESPACE)
