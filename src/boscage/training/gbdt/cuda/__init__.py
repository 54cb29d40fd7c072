"""The CUDA backend of gradient boosting. `backend` is its entry point.

All per-row work runs on the device. The host runs the same driver as the CPU backend, with one round trip for each
batch of nodes. Sums are exact integers and the scalar functions are shared, so both backends grow the same trees.
"""

from boscage.utils.optional_dependencies import require_extra

require_extra("cuda", 'device="cuda"')
