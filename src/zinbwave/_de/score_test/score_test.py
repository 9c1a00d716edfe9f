"""The score test of any hypotheses: two passes over a batch of genes, and statistics on their tables.

1. `BlockSummer` sums the scores of a null model over blocks of cells.
2. `RowScores` turns those sums into z-scores and fold changes, after `composition_bias` has corrected the depths.
3. `compute_far_quantiles` replaces each large z by the normal quantile of its permutation p-value.
4. `_compute_log_pvalues` applies the corrections in `calibration.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._matrix.walk import chunks
from ..._models.glm.dispersion import Dispersions
from ..._numerics.pvalues import chi2_log_sf, weighed
from ..._runtime.threads import in_parallel
from ..comparison import GeneTests, Sides
from ..composition import composition_bias
from .block_sums import BlockSummer
from .calibration import (
    N_DECILES,
    assign_deciles,
    compute_min_log_pvalues,
    compute_pvalue_weights,
    estimate_variance_inflation,
)
from .hypotheses import Hypotheses
from .null_model import JOB_ENTRIES, NullModel, ScoreModel, split_genes
from .statistic import RowScores
from .tails import FarTests, Pools, compute_far_quantiles, describe_far_tests

#: A job has at least so many genes, however many rows it has.
MIN_JOB_GENES = 4


class ScoreResult(NamedTuple):
    """What one score says of one comparison."""

    tests: GeneTests
    log_p: np.ndarray
    direction: np.ndarray  # (genes x df) unit vectors of the scores
    detection: np.ndarray  # (genes x df) z-scores of the number of non-zeros; 0 unless requested
    genes: np.ndarray  # their indices in the experiment
    sides: Sides


class GeneSelection(NamedTuple):
    """Which genes a test reads."""

    tested: np.ndarray  # ascending indices
    composition: (
        np.ndarray | None
    )  # those whose shared fold change belongs to depth; None if depths were given
    pairs: sparse.csr_array | None = None  # a (comparisons x all genes) mask, if only some pairs are tested
    folds: np.ndarray | None = None  # of all genes, under cross-fitting

    @property
    def required(self) -> np.ndarray:
        return self.tested if self.composition is None else np.union1d(self.tested, self.composition)


class ScoreTest:
    """Runs on construction, and keeps a row of numbers in single precision for each (comparison, gene)."""

    def __init__(
        self,
        model: ScoreModel,
        hypotheses: Hypotheses,
        selection: GeneSelection,
        with_detection: bool = False,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._model, self._hypotheses, self._with_detection = model, hypotheses, with_detection
        counts, n_comparisons, df = model.counts, len(hypotheses.comparisons), hypotheses.df
        self._genes, self._pairs = selection.tested, selection.pairs
        #: The first test of each comparison.
        self._starts = np.arange(n_comparisons + 1) * len(self._genes)
        n_tests = self._starts[-1]
        if self._pairs is not None:
            n_tests, self._starts, self._pairs = (
                self._pairs.nnz,
                self._pairs.indptr,
                self._pairs.sorted_indices(),
            )
            numbered = np.arange(1, n_tests + 1), self._pairs.indices, self._pairs.indptr
            self._pair_numbers = sparse.csr_array(numbered, self._pairs.shape).tocsc()
        widths = dict.fromkeys(("z", "quantile", "is_two_sided", "variance_ratio"), 1)
        widths |= dict.fromkeys(("change", "error", "direction"), df) | {"detection": df * with_detection}
        widths |= dict.fromkeys(("detected", "total", "weight"), 2)
        ends = np.cumsum(list(widths.values())).tolist()
        self._fields = {name: slice(end - widths[name], end) for name, end in zip(widths, ends, strict=True)}
        self._values = np.empty((n_tests, ends[-1]), np.float32)
        self._weight_sums = np.zeros(counts.n_genes)

        folds = (
            np.zeros(counts.n_genes, np.uint8)
            if selection.folds is None
            else selection.folds.astype(np.uint8)
        )
        self._summer = summer = BlockSummer(model, hypotheses.blocks, folds)
        batches = split_genes(selection.required, summer.entries_per_gene)
        if len(batches) == 1:
            summer.load_genes(batches[0])
        self.log_shifts = np.zeros((n_comparisons, df))
        if selection.composition is not None and model.is_rate_model:
            self.log_shifts = self._estimate_composition(selection.composition, len(batches) == 1)
        for batch in (
            [self._genes] if len(batches) == 1 else split_genes(self._genes, summer.entries_per_gene)
        ):
            if len(batches) > 1:
                summer.load_genes(batch)
            far_tests = list(in_parallel(self._test_genes, self._split_into_jobs(batch)))
            for positions, quantiles, is_two_sided in compute_far_quantiles(summer, far_tests):
                self._values[positions, self._fields["quantile"].start] = quantiles
                self._values[positions, self._fields["is_two_sided"].start] = is_two_sided
            on_progress()
        del self._summer

        self._log_p = self._compute_log_pvalues()

    def _split_into_jobs(self, genes: np.ndarray) -> list[np.ndarray]:
        """The genes of a job share their fold."""
        hypotheses, folds = self._hypotheses, self._summer.gene_folds[genes]
        n_columns = hypotheses.df + hypotheses.covariates.shape[1] + self._model.covariates.shape[1]
        n_rows = max(len(hypotheses.tested), len(hypotheses.blocks.sizes), len(self._model.bins))
        job_size = max(2 * JOB_ENTRIES // (n_rows * n_columns), MIN_JOB_GENES)
        by_fold = (genes[folds == fold] for fold in np.unique(folds))
        return [fold_genes[part] for fold_genes in by_fold for part in chunks(len(fold_genes), 1, job_size)]

    def _estimate_composition(self, genes: np.ndarray, is_loaded: bool) -> np.ndarray:
        """The (comparisons x df) log fold changes that the majority of some genes share."""
        hypotheses, summer = self._hypotheses, self._summer
        changes, errors = np.empty((2, len(genes), *self.log_shifts.shape))

        def estimate_job(job: np.ndarray) -> None:
            scores = RowScores(hypotheses, summer.compute_sums(job), self.log_shifts, True)
            rows = np.searchsorted(genes, job)
            changes[rows], errors[rows] = (values.swapaxes(0, 1) for values in scores.estimate_fold_changes())

        for batch in [genes] if is_loaded else split_genes(genes, summer.entries_per_gene):
            if not is_loaded:
                summer.load_genes(batch)
            list(in_parallel(estimate_job, self._split_into_jobs(batch)))
        changes, errors = changes.reshape(len(genes), -1), errors.reshape(len(genes), -1)
        parts = chunks(changes.shape[1], max(len(genes), 1), JOB_ENTRIES)
        shifts = in_parallel(lambda part: composition_bias(changes[:, part], errors[:, part]), parts)
        return np.concatenate(list(shifts)).reshape(self.log_shifts.shape)

    def _test_genes(self, genes: np.ndarray) -> tuple[FarTests, Pools]:
        hypotheses, is_rate_model, by_set = (
            self._hypotheses,
            self._model.is_rate_model,
            self._hypotheses.blocks.by_set,
        )
        sums = self._summer.compute_sums(genes, self._with_detection)
        scores = RowScores(hypotheses, sums, self.log_shifts, is_rate_model)
        statistic, regression = scores.compute_statistic()
        set_detected = by_set.sum(sums.detected)
        set_weights = by_set.sum(hypotheses.blocks.sizes[:, None] if sums.weight is None else sums.weight)
        self._weight_sums[genes] = set_weights[-1]

        z = statistic.z[..., None]
        fields = {
            "z": z,
            "quantile": z,
            "is_two_sided": 1,
            "variance_ratio": statistic.variance_ratio[..., None],
        }
        fields["change"], fields["error"] = scores.estimate_fold_changes() if is_rate_model else (0, 0)
        fields["direction"] = statistic.direction
        if self._with_detection:
            fields["detection"] = scores.compute_detection_z()
        for name, set_sums in (
            ("detected", set_detected),
            ("total", by_set.sum(sums.total)),
            ("weight", set_weights),
        ):
            fields[name] = hypotheses.sum_sides(set_sums).swapaxes(1, 2)
        values = np.empty((self._values.shape[1], *statistic.z.shape), np.float32)
        for name, field in fields.items():
            np.moveaxis(values[self._fields[name]], 0, 2)[...] = field

        if self._pairs is None:
            positions = self._starts[:-1, None] + np.searchsorted(self._genes, genes)
            self._values[positions] = np.moveaxis(values, 0, 2)
        else:
            positions = self._pair_numbers[:, genes].toarray() - 1
            self._values[positions[positions >= 0]] = values[:, positions >= 0].T
        return describe_far_tests(
            hypotheses,
            statistic,
            regression,
            sums,
            set_detected,
            self.log_shifts,
            genes,
            positions,
            is_rate_model,
        )

    def _get_test_genes(self, start: int, stop: int) -> np.ndarray:
        """The gene of each test in a range of comparisons."""
        if self._pairs is None:
            return np.tile(self._genes, stop - start)
        return self._pairs.indices[self._starts[start] : self._starts[stop]]

    def _compute_log_pvalues(self) -> np.ndarray:
        """(2 x tests): the calibrated and the asymptotic ones."""
        model, counts, df = self._model, self._model.counts, self._hypotheses.df
        deciles, weights = assign_deciles(counts.n_detected), np.ones(counts.n_genes)
        if isinstance(model, NullModel) and len(genes := self._genes):
            variances = model.compute_relative_variances(genes)
            weights[genes] = compute_pvalue_weights(variances, counts.n_detected[genes], counts.n_cells)
        log_p, sizes = np.empty((2, len(self._values))), np.diff(self._starts)
        min_log_p = np.full(len(sizes), -np.inf)
        if self._hypotheses.is_pair:
            min_log_p = compute_min_log_pvalues(self._hypotheses.side_sizes)

        def compute_job(part: slice) -> None:
            tests = slice(self._starts[part.start], self._starts[part.stop])
            genes, comparisons = (
                self._get_test_genes(part.start, part.stop),
                np.arange(part.stop - part.start),
            )
            z, quantile, is_two_sided, variance_ratio = self._values[tests, :4].T.astype(
                np.float64, order="C"
            )
            if not model.is_rate_model:
                # The score of zeros has seen the labels, so permutation may only weaken it.
                quantile = np.minimum(quantile, z)
            families = np.repeat(comparisons * N_DECILES, sizes[part]) + deciles[genes]
            quantile /= np.sqrt(estimate_variance_inflation(z, variance_ratio, families))
            log_p[1, tests] = calibrated = chi2_log_sf(z**2, df)
            changed = np.flatnonzero((quantile != z) | (is_two_sided == 0))
            calibrated[changed] = chi2_log_sf(quantile[changed] ** 2, df)
            if df == 1:
                calibrated -= np.log(2) * (1 - is_two_sided)
            log_p[0, tests] = weighed(calibrated, weights[genes]).clip(
                np.repeat(min_log_p[part], sizes[part])
            )

        list(in_parallel(compute_job, chunks(len(sizes), sizes, JOB_ENTRIES)))
        return log_p

    def get_result(self, index: int) -> ScoreResult:
        """Of one comparison, for the genes that have a count on either of its sides."""
        hypotheses, model, df = self._hypotheses, self._model, self._hypotheses.df
        genes, rows = self._get_test_genes(index, index + 1), slice(*self._starts[index : index + 2])
        values, log_p = self._values[rows].T.astype(np.float64, order="C"), self._log_p[:, rows]
        if (
            not (has_counts := values[self._fields["detected"]].any(0)).all()
            and hypotheses.pools[index, 1] >= 0
        ):
            genes, values, log_p = genes[has_counts], values[:, has_counts], log_p[:, has_counts]
        fields = {name: values[part].T for name, part in self._fields.items()}
        weight_sums = np.vstack([fields["weight"].T, self._weight_sums[genes]]).T
        n_coefficients = hypotheses.n_strata[index] + df
        n_coefficients += hypotheses.covariates.shape[1] + model.covariates.shape[1]
        trend, genewise, prior_df, log_cpm = model.dispersions
        tests = GeneTests(
            fields["change"],
            fields["error"],
            values[0] ** 2,
            df,
            np.where(weight_sums[:, 2] > n_coefficients, log_p[1], np.nan),
            model.converged[genes],
            Dispersions(trend[genes], genewise[genes], prior_df, log_cpm[genes]),
            weight_sums,
            fields["total"][:, 0] + fields["total"][:, 1],
        )
        detection = fields["detection"] if self._with_detection else np.zeros((len(genes), df))
        sides = Sides(fields["detected"], fields["total"])
        return ScoreResult(tests, log_p[0].copy(), fields["direction"], detection, genes, sides)
