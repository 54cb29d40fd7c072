"""Run a fit on the workers of a Dask cluster, independently of the estimator that is fitted."""

from boscage.utils.optional_dependencies import require_extra

require_extra("dask", "Work on a cluster")
