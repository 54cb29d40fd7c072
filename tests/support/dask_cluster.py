"""Start local Dask clusters for tests."""

import logging


def start_cluster(**options):
    """Return a `LocalCluster` on the loopback interface. `options` override the defaults."""
    from distributed import LocalCluster  # imported here, so that a conftest can skip its tests if Dask is absent

    defaults = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
    return LocalCluster(**(defaults | options))
