"""Every use of Ray's private interfaces. `pyproject.toml` admits only the versions tested."""

from ray._private.node import Node
from ray.experimental import internal_kv

# Ray's key-value store, which every process of a cluster reaches without an actor.
get = internal_kv._internal_kv_get
put = internal_kv._internal_kv_put
keys = internal_kv._internal_kv_list


def delete(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True)


def skip_monitors() -> None:
    """Keep `ray.init()` from starting three Python processes, of 1 s of CPU each.

    They serve the dashboard, relay logs and scale the cluster. The change lasts, so it is only for
    a process of our own.
    """
    for method in ("start_api_server", "start_log_monitor", "start_monitor"):
        getattr(Node, method)  # Raises if Ray has renamed it.
        setattr(Node, method, lambda *arguments, **options: None)
