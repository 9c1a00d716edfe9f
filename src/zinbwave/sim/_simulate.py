from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.store.simulation import simulated
from .._matrix.walk import take_rows
from .._models.simulation.draws import balanced_signs, draw_zinb, papers_fold_changes, resample
from .._models.simulation.population import Population
from .._runtime.arguments import check_share, check_whole, numbers_above
from ._estimate import Estimate, estimate

GROUPS = ("A", "B")


def simulate(
    template: AnnData | Estimate,
    *,
    n_cells: int | tuple[int, int] | None = None,
    n_genes: int | None = None,
    de_fraction: float = 0.1,
    fold_change: Any = None,
    up_fraction: float = 0.5,
    library_sizes: Any = None,
    layer: str | None = None,
    rng: int | np.random.Generator = 0,
) -> AnnData:
    """Simulate two groups of cells like those of a real data set, with known differential expression.

    Each gene takes all its parameters from one gene of the template. A DE gene's NB mean differs between
    the groups by its fold change, half of it on each side. Nothing else differs: not the dispersion, nor
    the probability of an excess zero. See :doc:`/methods/simulation`.

    Parameters
    ----------
    template
        An AnnData of raw counts, or the result of :func:`estimate` or :func:`estimate_nb`.
    n_cells
        Cells in all, split evenly; or the sizes of the two groups. None is as many as there are
        `library_sizes`, or cells in the template.
    n_genes
        None is as many as in the template. Fewer are a sample of its genes, so totals fall in proportion.
    de_fraction
        The share of genes that differ.
    fold_change
        The ratio of a DE gene's higher mean to its lower, or a list of them to draw from. None is the
        paper's: 2 plus an exponential variable of mean 2.
    up_fraction
        About this share of the DE genes are higher in group B. At 0.5 the groups have the same expected totals.
    library_sizes
        Expected totals over all the template's genes: one for every cell, group A first, or one for
        all. None resamples the template's.
    layer
        Where the counts of an AnnData are. None is ``layers["counts"]`` if it exists, else `X`.
    rng
        Seeds everything.

    Returns
    -------
    A new AnnData with sparse counts in `X`, ``obs["group"]`` (A and B), ``var["is_de"]``,
    ``var["true_log2fc"]`` (B over A), ``layers["excess_zero"]``, and the true parameters.

    Examples
    --------
    >>> adata = zw.sim.simulate(zw.datasets.pbmc700(), n_cells=60, n_genes=500, fold_change=4)
    >>> adata.var["true_log2fc"].abs().value_counts().to_dict()
    {0.0: 450, 2.0: 50}
    """
    if not isinstance(template, AnnData | Estimate):
        raise TypeError(
            f"`template` must be an AnnData or from `zw.sim.estimate`; got {type(template).__name__}."
        )
    check_share("de_fraction", de_fraction)
    check_share("up_fraction", up_fraction)
    if n_genes is not None:
        check_whole("n_genes", n_genes, 1)
    changes = None if fold_change is None else numbers_above("fold_change", fold_change, 1)
    totals = None if library_sizes is None else numbers_above("library_sizes", library_sizes, 0)
    n_own = template.n_obs if isinstance(template, AnnData) else len(template.cells)
    in_second = _groups(n_cells, totals, n_own)
    for_genes, for_cells, for_changes, for_counts = np.random.default_rng(rng).spawn(4)
    learnt = estimate(template, layer=layer) if isinstance(template, AnnData) else template

    everything = Population(*(learnt.genes[name].to_numpy(float) for name in Population._fields))
    picked = resample(len(learnt.genes), n_genes or len(learnt.genes), for_genes)
    genes = take_rows(everything, picked)
    models = learnt.cells.iloc[resample(n_own, len(in_second), for_cells)]
    totals = np.full(len(models), models["total"] if totals is None else totals, float)
    cells = everything.cells_with(totals, models["zero_shift"].to_numpy())
    log2fc = _log2_fold_changes(genes.mean_counts(cells), de_fraction, changes, up_fraction, for_changes)
    rates = genes.rate * np.exp2([-log2fc / 2, log2fc / 2])

    def mu_and_pi(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return cells.depth[rows, None] * rates[in_second[rows]], genes.excess_probability(
            take_rows(cells, rows)
        )

    counts, excess = draw_zinb(len(totals), genes.dispersion, mu_and_pi, for_counts)
    obs = pd.DataFrame(
        {
            "group": pd.Categorical.from_codes(in_second, pd.Index(GROUPS, dtype=object)),
            "library_size": totals,
            "true_depth": cells.depth,
        },
        _names("cell", len(totals)),
    )
    var = pd.DataFrame(
        {
            "is_de": log2fc != 0,
            "true_log2fc": log2fc,
            "true_rate": genes.rate,
            "true_dispersion": genes.dispersion,
        },
        _names("gene", len(picked)),
    )
    var["template_gene"] = pd.Series(learnt.genes.index[picked].to_numpy(object), var.index, dtype=object)
    return simulated(
        counts, excess, obs, var, {"de_fraction": float(de_fraction), "up_fraction": float(up_fraction)}
    )


def _names(stem: str, count: int) -> pd.Index:
    return pd.Index([f"{stem}{index}" for index in range(count)], dtype=object)


def _groups(n_cells: Any, totals: np.ndarray | None, n_template: int) -> np.ndarray:
    """0 for each cell of the first group, then 1 for each of the second."""
    n_given = 1 if totals is None else len(totals)
    if n_cells is None:
        n_cells = n_given if n_given > 1 else n_template
    if np.shape(n_cells) != (2,):
        check_whole("n_cells", n_cells, 2)
        n_cells = n_cells - n_cells // 2, n_cells // 2
    for size in n_cells:
        check_whole("n_cells", size, 1)
    if n_given not in (1, sum(n_cells)):
        raise ValueError(
            f"`library_sizes` must be one number, or one for each of {sum(n_cells):,} cells; got {n_given:,}."
        )
    return np.repeat([0, 1], n_cells)


def _log2_fold_changes(
    means: np.ndarray,
    de_fraction: float,
    changes: np.ndarray | None,
    up_fraction: float,
    rng: np.random.Generator,
) -> np.ndarray:
    expressed, n_de = np.flatnonzero(means > 0), round(de_fraction * len(means))
    if n_de > len(expressed):
        raise ValueError(
            f"`de_fraction` asks for {n_de:,} DE genes, but only {len(expressed):,} have counts in the template. "
            "Lower it, or run `sc.pp.filter_genes(adata, min_cells=1)` on the template."
        )
    changed = rng.choice(expressed, n_de, replace=False)
    ratios = papers_fold_changes(n_de, rng) if changes is None else rng.choice(changes, n_de)
    log2fc = np.zeros(len(means))
    log2fc[changed] = np.log2(ratios) * balanced_signs(
        means[changed] * (ratios - 1) / np.sqrt(ratios), up_fraction, rng
    )
    return log2fc
