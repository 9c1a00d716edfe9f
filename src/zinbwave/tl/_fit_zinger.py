from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.lazy import loaded
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.store import zinger as zinger_store
from .._anndata.store.kinds import ZINGER_FIT
from .._design.columns import positive_cell_values
from .._design.factors import check_formula
from .._design.terms import as_design, check_size, formula_terms, standardised
from .._matrix.selection import select
from .._models import zinger
from .._models.size_factors import SIZE_FACTORS
from .._numerics.design_matrix import Design
from .._runtime.messages import log, progress, warn
from .._runtime.settings import check_dense_size


def fit_zinger(
    adata: AnnData,
    *,
    design: str = "~ 1",
    zero_design: str = "~ 1",
    size_factors: Any = None,
    layer: str | None = None,
    key_added: str = ZINGER_FIT.key,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate zingeR's observation weights, an alternative to those of ZINB-WaVE.

    The probability of an excess zero is the same for all genes of a cell, and logistic in the
    cell's log depth. Each gene has its own NB regression and dispersion. Use the result with
    ``rank_genes_weighted(adata, weights="zinger_weights")``.

    Parameters
    ----------
    design
        A formula over `obs` for the NB means. R's recipe names the tested groups here, but weights
        that have seen them make tests more liberal. A continuous term makes large fits much slower.
    zero_design
        A formula over `obs` of terms that join log depth in the zero probability.
    size_factors
        An `obs` column or an array, proportional to each cell's depth. None is its total times
        its TMM factor.
    key_added
        With ``"k"``, write ``uns["k"]`` and ``layers["k_weights"]``.

    Returns
    -------
    None, or the copy. Writes ``layers["zinger_weights"]``, ``uns["zinger"]`` (trace, convergence),
    ``obsm["zinger_cells"]`` (pi, log depth) and ``varm["zinger_genes"]`` (dispersion).

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinger(adata, size_factors="total_counts")
    >>> float(adata.layers["zinger_weights"].max())
    1.0
    """
    layer = choose_layer(adata, layer)
    check_output(adata, key_added, copy, ZINGER_FIT)
    check_dense_size(adata.shape, "The layer of weights", "Use `zw.tl.fit_zinbwave(store_weights=False)`.")
    check_formula(obs := loaded(adata.obs), design, "design")
    check_formula(obs, zero_design, "zero_design")

    with computing(device):
        selection = select(adata.obs_names, everything := read_counts(adata, layer))
        counts, cells = selection.counts, selection.cells
        means = (
            Design.intercept(len(cells)).join(_covariates(obs.iloc[cells], design, "design")).independent()
        )
        zeros = _covariates(obs.iloc[cells], zero_design, "zero_design")
        if size_factors is None:
            depth = SIZE_FACTORS["tmm"](counts)
        else:
            depth = positive_cell_values(obs, size_factors, "size_factors", cells)
        with progress("zingeR", "rounds") as bar:
            fit = zinger.fit_zinger(counts, means, zeros.matrix, np.log(depth), bar.update)
        weights = np.ones(adata.shape, np.float32)
        for genes, values in zinger.zinger_weights(counts, fit.model):
            weights[np.ix_(cells, selection.genes[genes])] = values.T

    log(f"zingeR: zeros weigh {fit.trace[-1]:.3f} on average after {len(fit.trace)} rounds")
    if not fit.converged:
        warn(f"zingeR did not converge; see `zw.pl.convergence(adata, {key_added!r})`.")
    adata = writable(adata, copy)
    params = {"layer": layer, "design": design, "zero_design": zero_design}
    zinger_store.write_fit(adata, key_added, everything, fit, cells, selection.genes, weights, params)
    return adata if copy else None


def _covariates(obs: pd.DataFrame, formula: str, argument: str) -> Design:
    terms = formula_terms(obs, formula, argument)
    check_size(terms, len(obs))
    return as_design(standardised(terms), len(obs))
