"""How many cells each fitted model expects to have each count."""

import numpy as np
from scipy import sparse, stats

from .cells import Cells
from .fit import fit_models, lattice_shift
from .table import tabulate


def expected_cells(
    gene: sparse.csr_array, cells: Cells, priors: str, ends: np.ndarray
) -> dict[str, np.ndarray]:
    """For one gene, at the posterior means. Bins run from 0 to each of `ends`, inclusive, and then on."""
    _, posteriors = fit_models(tabulate(gene, cells), priors, lattice_shift(cells, np.random.default_rng(0)))
    expected = {}
    for name, posterior in posteriors.items():
        mean = posterior.means[0, cells.stratum] * np.exp(cells.offset)
        if (dispersion := posterior.columns.get("dispersion")) is None:
            counts = stats.poisson(mean)
        else:
            counts = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
        pi = posterior.columns.get("pi", 0.0)
        at_most = [(pi + (1 - pi) * counts.cdf(end)).sum() for end in ends]
        expected[name] = np.diff([0, *at_most, len(mean)])
    return expected
