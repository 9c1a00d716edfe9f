"""What an engine is asked, and what it answers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from .._models.glm.dispersion import Dispersions
from .._numerics.design_matrix import Design


@dataclass(frozen=True)
class Comparison:
    """One hypothesis: `contrast @ coefficients = 0` in `design`, which then reduces to `null`.

    The columns `tested` extend `null` to `design`, and their coefficients are `contrast @ coefficients`.
    Cells that are alike may share a row of the arrays.
    """

    design: Design
    null: Design
    contrast: np.ndarray  # (df x coefficients)
    tested: np.ndarray  # (rows x df), of a spread near 1/2
    covariates: Design  # the terms that the hypothesis does not touch
    coding: np.ndarray  # maps coefficients to those of R's treatment coding
    group: np.ndarray  # masks of the rows that count for and against a fold change
    reference: np.ndarray
    sets: np.ndarray  # (rows x sets) indicators of the strata compared; one set for a slope
    rows: np.ndarray  # of the cells
    labels: np.ndarray | None = None  # of all groups, numbered from 0, if groups are compared
    unit: float = 1.0  # the user's contrast over ours

    @classmethod
    def of_labels(
        cls,
        labels: np.ndarray,
        group: int,
        reference: int,
        covariates: Design,
        coded: np.ndarray,
        rows: np.ndarray,
    ) -> Comparison:
        """Two of the labels 0, 1, ..., in a model with a mean for each. `coded` are the raw covariates."""
        means = Design.of_labels(labels)
        design = means.join(covariates).independent()
        contrast = np.zeros((1, design.matrix.shape[1]))
        contrast[0, [group, reference]] = 1, -1
        null = Design.of_labels(np.where(labels == group, reference, labels)).join(covariates).independent()
        treatment = np.column_stack([np.ones(len(labels)), means.matrix[:, 1:], coded])
        coding = np.linalg.lstsq(treatment, design.matrix)[0]
        sets = means.matrix[:, [group, reference]]
        tested, sides = sets @ np.array([[0.5], [-0.5]]), (labels == group, labels == reference)
        return cls(design, null, contrast, tested, covariates, coding, *sides, sets, rows, labels)

    @property
    def df(self) -> int:
        """How many coefficients are tested; 0 if the covariates explain the contrast."""
        return self.design.matrix.shape[1] - self.null.matrix.shape[1]

    @property
    def sides(self) -> np.ndarray:
        """(rows x 3) indicators of the group, the reference and all cells."""
        return np.column_stack([self.group, self.reference, np.ones(len(self.group))])

    @property
    def against_rest(self) -> bool:
        return self.labels is not None and bool((self.group | self.reference).all())

    def of_cells(self) -> Comparison:
        """With a row for each cell."""
        rows = self.rows
        arrays = {name: getattr(self, name)[rows] for name in ("tested", "group", "reference", "sets")}
        designs = {name: getattr(self, name).take(rows) for name in ("design", "null", "covariates")}
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, **arrays, **designs, labels=labels, rows=np.arange(len(rows)))

    def alone(self) -> Comparison | None:
        """The same two groups without the other cells; None if there are none, or if the contrast needs them."""
        compared = self.group | self.reference
        if self.labels is None or self.against_rest:
            return None
        covariates = self.covariates.take(compared)
        covariates = replace(covariates, levels=covariates.levels[:, covariates.levels.any(0)])
        rows = (np.cumsum(compared) - 1)[self.rows[compared[self.rows]]]
        labels = self.group[compared].astype(int)
        alone = Comparison.of_labels(labels, 1, 0, covariates, covariates.matrix, rows)
        return alone if alone.df and alone.design.matrix.shape[1] < len(rows) else None


@dataclass(frozen=True)
class GeneTests:
    """An engine's results for one comparison, an entry for each gene."""

    log_fold_change: np.ndarray  # (genes x tested columns); natural logarithms, as are the standard errors
    standard_error: np.ndarray
    statistic: np.ndarray
    df: int
    log_p: np.ndarray  # NaN if there is no test
    converged: np.ndarray
    dispersions: Dispersions
    weight_sums: np.ndarray  # (genes x 3), over the group, the reference and all cells
    abundance: np.ndarray  # what independent filtering goes by

    def of_genes(self, genes: np.ndarray) -> GeneTests:
        return GeneTests(**of_genes(vars(self), genes))


def of_genes[Record](record: Record, genes: np.ndarray | slice) -> Record:
    """Of arrays that have a row for each gene, beside numbers that hold for all."""
    return jax.tree.map(
        lambda each: each[genes] if isinstance(each, np.ndarray) and each.ndim else each, record
    )


class Sides(NamedTuple):
    """(genes x 2) sums over the cells of the group and of the reference."""

    detected: np.ndarray
    totals: np.ndarray


class Confirmation(NamedTuple):
    """What is known of a comparison of clusters, beside the p-values against cross-fitted labels."""

    own_log_p: np.ndarray  # against the user's labels
    separation: float  # the adjusted p-value that the sides differ by more than depth and covariates


class Outcome(NamedTuple):
    """One comparison's results, with the p-values to report."""

    tests: GeneTests
    log_p: np.ndarray
    weights_share: float  # of the weighted score, in the combined p-value
    genes: np.ndarray | slice = slice(None)  # which of the experiment's these are
    sides: Sides | None = None  # if the test has counted them
    confirmation: Confirmation | None = None
    weighted_genes: np.ndarray | None = (
        None  # if two scores were combined, the genes that report the weighted one
    )
