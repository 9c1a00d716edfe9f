"""The methods that users choose from. To add one, give it an entry in `ENGINES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .._matrix.counts import Counts
from .._models.glm.data import GlmData
from .._models.glm.dispersion import Dispersions
from .._models.glm.pool import Pool
from .._models.weights import Weights
from .._numerics.design_matrix import Design
from .._numerics.strata import Strata
from .._runtime.arguments import check_choice
from .bulk.deseq2 import Deseq2, with_largest_weight_one
from .bulk.edger import fit_edger
from .bulk.voom import Voom
from .comparison import Comparison, GeneTests
from .experiment import Experiment
from .zinb_lrt import ZinbLrt


class Fit(Protocol):
    """An engine's fit of one design, against which any number of its contrasts can be tested. See `Engine.fit`."""

    dispersions: Dispersions

    def test(self, comparison: Comparison) -> GeneTests: ...


@dataclass(frozen=True)
class Engine:
    """A method as published."""

    tests: tuple[str, ...]  # the first is the default for cells
    fit: (
        Callable[[GlmData, Design, str], Fit] | None
    )  # of a design, for one of its tests; None for "zinb" alone
    size_factors: str | None = None  # a key of `SIZE_FACTORS`
    rescale_weights: Callable[[Counts, Weights | None], Weights | None] = lambda _, weights: weights


ENGINES = {
    "zinb": Engine(("mean", "zero", "both"), None),
    "edger": Engine(("f", "lrt", "ql"), fit_edger, "tmm"),
    "deseq2": Engine(("lrt", "wald"), Deseq2, "poscounts", with_largest_weight_one),
    "voom": Engine(("t",), Voom, "tmm"),
}


class Method(NamedTuple):
    """How to test."""

    name: str
    test: str
    calibrate: bool  # by resampling
    guarded: bool = (
        False  # across samples: whether to learn from the informative genes, and bound p by the QL test's
    )

    @property
    def is_general(self) -> bool:
        """Whether, across samples, it takes blocks and terms that vary within samples."""
        return not self.calibrate and (self.name == "zinb" or self.test == "ql")

    @property
    def of_zeros(self) -> bool:
        return self.name == "zinb" and self.test != "mean"

    @property
    def engine(self) -> Engine:
        return ENGINES[self.name]


DEFAULT = Method("zinb", "mean", True)


def from_fit(weights: object) -> bool:
    return isinstance(weights, str) and weights == "auto"


def choose_method(
    method: str | None, test: str | None, weights: object, calibrate: bool | None, on_samples: bool = False
) -> Method:
    # The unweighted score test has no uncalibrated form, and does not serve samples.
    has_zinb = from_fit(weights) or (
        weights is None and not on_samples and (calibrate is None or bool(calibrate))
    )
    if method is None:
        is_zinb_test = test in ENGINES["zinb"].tests or (test is None and not on_samples)
        method = "zinb" if has_zinb and (is_zinb_test or (from_fit(weights) and not on_samples)) else "edger"
    check_choice("method", method, ENGINES)
    if on_samples and (test in ("zero", "both") or not (weights is None or from_fit(weights))):
        raise ValueError(
            'Across samples, only the mean is tested, and only `method="zinb"` has weights, its own. Leave out `weights` '
            "and `test`. `sample_key=False` tests cells instead."
        )
    if method == "zinb" and not (has_zinb and (from_fit(weights) or test in (None, "mean"))):
        raise ValueError(
            '`method="zinb"` fits its own weights, and takes `weights=None` only for the calibrated test of the cells\' '
            'mean. Leave `weights` out, or use `method="edger"`.'
        )
    if test is None:
        test = "ql" if on_samples and method == "edger" else ENGINES[method].tests[0]
    check_choice(f"test` of `method={method!r}", test, ENGINES[method].tests)
    if calibrate is not None and not isinstance(calibrate, bool | np.bool_):
        raise ValueError(f"`calibrate` must be True, False or None; got {calibrate!r}.")
    if on_samples:
        resampled = bool(calibrate) and method != "zinb"
        return Method(method, test, resampled, not resampled and (calibrate is None or bool(calibrate)))
    return Method(method, test, calibrate is None or bool(calibrate))


def published_tests(
    experiment: Experiment, method: Method, comparisons: Sequence[Comparison], pool: Pool | None = None
) -> Callable[[Comparison], GeneTests]:
    """Tests one comparison after another, and keeps a fit for as long as they share its design.

    A `pool` from `shared_pool` may be at hand.
    """
    last: list[tuple[Design, Fit | ZinbLrt]] = []
    if (fit := method.engine.fit) and pool is None and len(comparisons) > 1:
        of_rows = Strata.of(*(each.design.strata().codes for each in comparisons))
        pool = shared_pool(experiment, method, Strata.of(of_rows.codes[comparisons[0].rows]))

    def fitted(comparison: Comparison, design: Design) -> Fit | ZinbLrt:
        if fit is None:
            return ZinbLrt(experiment, comparison, method.test)
        return fit(glm_data(experiment, method.engine, design.strata(), pool), design, method.test)

    def test(comparison: Comparison) -> GeneTests:
        comparison = comparison.of_cells()
        design = comparison.design if fit else comparison.null
        if not last or not np.array_equal(design.matrix, last[0][0].matrix):
            last[:] = [(design, fitted(comparison, design))]
        return last[0][1].test(comparison)

    return test


def shared_pool(experiment: Experiment, method: Method, strata: Strata) -> Pool | None:
    """Lets all designs that are constant within some strata of the cells share one pass over the counts."""
    pool = glm_data(experiment, method.engine, strata).pool
    return pool if pool is not None and pool.is_kept else None


def glm_data(experiment: Experiment, engine: Engine, strata: Strata, pool: Pool | None = None) -> GlmData:
    weights = engine.rescale_weights(experiment.counts, experiment.weights)
    offset = experiment.log_depth(engine.size_factors, weights is not None)
    return GlmData(experiment.counts, weights, offset, strata, pool)
