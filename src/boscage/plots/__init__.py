"""Plots of fitted models. Each function draws on the Matplotlib axes `ax`, by default new ones, and returns them."""

from boscage.utils.optional_dependencies import require_extra

require_extra("report", "Plotting")

from boscage.plots.ensembles import plot_bias_variance as plot_bias_variance  # noqa: E402
from boscage.plots.ensembles import plot_contributions as plot_contributions  # noqa: E402
from boscage.plots.ensembles import plot_diversity as plot_diversity  # noqa: E402
from boscage.plots.ensembles import plot_error_by_members as plot_error_by_members  # noqa: E402
from boscage.plots.ensembles import plot_funnel as plot_funnel  # noqa: E402
from boscage.plots.ensembles import plot_miss_rate_by_load as plot_miss_rate_by_load  # noqa: E402
from boscage.plots.features import plot_effect as plot_effect  # noqa: E402
from boscage.plots.features import plot_importances as plot_importances  # noqa: E402
from boscage.plots.performance import plot_calibration as plot_calibration  # noqa: E402
from boscage.plots.performance import plot_learning_curve as plot_learning_curve  # noqa: E402
from boscage.plots.performance import plot_precision_recall as plot_precision_recall  # noqa: E402
from boscage.plots.performance import plot_predictions as plot_predictions  # noqa: E402
from boscage.plots.performance import plot_residuals as plot_residuals  # noqa: E402
from boscage.plots.performance import plot_roc as plot_roc  # noqa: E402
