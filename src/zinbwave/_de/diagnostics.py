"""Signs that a test cannot answer what was asked."""

from collections.abc import Sequence

import numpy as np

from .._runtime.messages import warn
from .composition import composition_bias
from .experiment import Experiment
from .groups import Comparisons, side_sums

SUSPECT_DEPTH_RATIO = 20
FEWEST_TO_RESAMPLE = 10
#: Among fewer genes, the published size factors can follow a few that change.
PANEL_GENES = 50


def warn_of_few_labellings(experiment: Experiment, comparisons: Comparisons) -> None:
    n_rows = experiment.counts.n_cells
    if (
        n_units := int(min(side_sums(comparisons, np.ones(n_rows)).sum(1).min(), n_rows))
    ) < FEWEST_TO_RESAMPLE:
        warn(
            f"{n_units} {experiment.unit}s allow too few label permutations for a calibrated test to reach significance. "
            'If they are bulk samples, use `method="edger", weights=None, calibrate=False`.'
        )


def warn_of_depth_gap(experiment: Experiment, comparisons: Comparisons, labels: Sequence[str]) -> None:
    """A change that nearly all genes share cannot be told from depth."""
    if experiment.size_factors is not None or experiment.pseudobulk is not None:
        return
    log_totals = np.log(experiment.genes_alone.cell_totals)
    group, reference = (
        side_sums(comparisons, log_totals) / side_sums(comparisons, np.ones(len(log_totals)))
    ).T
    ratios = np.exp(np.abs(group - reference))
    for index in np.flatnonzero(ratios > SUSPECT_DEPTH_RATIO)[:1]:
        warn(
            f"In the test of {labels[index]!r}, the cells of one side have {ratios[index]:,.0f} times the counts of the other's. "
            "That has been taken for sequencing depth. If it is expression, pass `size_factors`."
        )


def check_panel(experiment: Experiment, label: str, changes: np.ndarray, errors: np.ndarray) -> None:
    """That depth has not left the unchanged majority of a panel a log2 fold change large enough to be discovered."""
    if len(changes) >= PANEL_GENES or experiment.size_factors is not None:
        return
    (shared,) = composition_bias(np.log(2) * changes[:, None], np.log(2) * errors[:, None]) / np.log(2)
    if shared and abs(shared) > np.nanmedian(errors):
        raise ValueError(
            f"In the test of {label!r}, most of the {len(changes)} genes share a log2 fold change of {shared:.2f}: "
            "they are too few to estimate depths from. Pass `size_factors`, such as the totals over all genes, or "
            "over those that do not change."
        )
