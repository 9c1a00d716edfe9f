from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import computing
from .._anndata.read.annotations import read_annotations
from .._anndata.read.counts import choose_layer, read_counts
from .._design.factors import check_width
from .._design.terms import as_design, check_size, covariate_terms, standardised
from .._matrix.selection import Selection, select
from .._matrix.walk import join_rows
from .._models.simulation.population import Population, nb_population, zinb_population
from .._numerics.design_matrix import Design


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """What :func:`simulate` needs of a data set. It can be pickled, and used any number of times.

    Attributes
    ----------
    genes
        A row for each gene, from the rarest up: its NB mean for each count of a cell's depth (``rate``),
        its ``dispersion``, and the ``zero_intercept`` and ``zero_slope`` of its logit of a zero on the
        log of the total count. The intercept of a gene without excess zeros is minus infinity.
    cells
        A row for each cell, from the shallowest up: its ``total`` count, and the ``zero_shift`` of its logits.

    Examples
    --------
    >>> zw.sim.estimate(zw.datasets.pbmc700())
    Estimate from 700 cells and 765 genes
    """

    genes: pd.DataFrame
    cells: pd.DataFrame

    def __repr__(self) -> str:
        return f"Estimate from {len(self.cells):,} cells and {len(self.genes):,} genes"


def estimate(adata: AnnData, *, layer: str | None = None) -> Estimate:
    """Learn from real single cells how to simulate others (Van den Berge et al. 2018, Eq. 5 and 6).

    Each gene's NB is estimated from its positive counts, and its zeros are modelled on its abundance and
    the cell's depth; see :doc:`/methods/simulation`. Differences between cell types count as dispersion, so give
    one type to mimic one.

    Parameters
    ----------
    adata
        Cells x genes, with raw counts in `layer`. Genes without counts stay in the estimate, and are
        simulated as empty; filter genes as you would for a test.

    Examples
    --------
    >>> template = zw.sim.estimate(zw.datasets.pbmc700())
    >>> [zw.sim.simulate(template, n_cells=n, n_genes=200).shape for n in (20, 50)]
    [(20, 200), (50, 200)]
    """
    selection = _selection(adata, layer)
    with computing(None):
        return _named(adata, selection, *zinb_population(selection.counts))


def estimate_nb(
    adata: AnnData, *, covariates: str | Sequence[str] | None = None, layer: str | None = None
) -> Estimate:
    """Learn from bulk samples, or any counts, how to simulate NB counts without excess zeros.

    Each gene gets its mean and edgeR's gene-wise dispersion. With :func:`add_zeros` this is the simulation
    of Figure 1 in Van den Berge et al. (2018).

    Parameters
    ----------
    adata
        Samples x genes, with raw counts in `layer`.
    covariates
        `obs` columns, such as the groups and batches, whose effects must not count as dispersion.

    Examples
    --------
    >>> template = zw.sim.estimate_nb(zw.datasets.pbmc700(), covariates="cell_type")
    >>> zw.sim.simulate(template, n_cells=10).layers["excess_zero"].nnz
    0
    """
    annotations = read_annotations(adata, covariates)
    check_width(annotations.covariate_widths(covariates))
    annotations.check_covariates_vary(covariates)
    selection = _selection(adata, layer)
    n_cells = selection.counts.n_cells
    terms = standardised(covariate_terms(annotations, covariates, selection.cells))
    check_size(terms, n_cells)
    design = Design.intercept(n_cells).join(as_design(terms, n_cells)).independent()
    with computing(None):
        return _named(adata, selection, nb_population(selection.counts, design), np.zeros(n_cells))


def _selection(adata: AnnData, layer: str | None) -> Selection:
    counts = read_counts(adata, choose_layer(adata, layer))
    selection = select(adata.obs_names, counts)
    if min(shape := selection.counts.matrix.shape) < 2:
        raise ValueError(
            f"A template needs at least 2 cells and 2 genes with counts; it has {shape[0]} and {shape[1]}."
        )
    return selection


def _named(adata: AnnData, selection: Selection, population: Population, shifts: np.ndarray) -> Estimate:
    empty = np.setdiff1d(np.arange(adata.n_vars), selection.genes)
    columns = join_rows([Population.of_nb(np.zeros(len(empty)), np.ones(len(empty))), population])._asdict()
    return Estimate(
        pd.DataFrame(columns, adata.var_names[np.append(empty, selection.genes)]),
        pd.DataFrame(
            {"total": selection.counts.cell_totals, "zero_shift": shifts}, adata.obs_names[selection.cells]
        ),
    )
