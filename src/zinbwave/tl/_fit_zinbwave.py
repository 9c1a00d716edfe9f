from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.lazy import loaded
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.genes import latent_mask
from .._anndata.store import fit as fit_store
from .._anndata.store.fit import IndexedFit
from .._anndata.store.kinds import WAVE_FIT
from .._design.embedding import learn_mixing, mixed
from .._design.wave import (
    ModelArguments,
    WaveProblem,
    check_fit_size,
    latent_selection,
    select_counts,
    wave_problem,
)
from .._matrix.counts import Counts
from .._models.wave.axes import estimate_axes
from .._models.wave.drivers import fit_from_scratch, fit_with_fixed_factors
from .._models.wave.embedding import fit_embedding
from .._models.wave.weights import weights_layer
from .._runtime.arguments import check_choice, check_whole, listing
from .._runtime.messages import announce, log, progress, warn
from .._runtime.settings import size_text

COLLAPSED_FACTOR = 1e-3
#: A smaller weights layer is not announced. A saved sparse matrix takes `NONZERO_BYTES` for each non-zero.
MIN_REPORTED_BYTES, NONZERO_BYTES = 10**8, 8


def fit_zinbwave(
    adata: AnnData,
    *,
    design: str = "~ 1",
    n_comps: int = 10,
    epsilon: float | None = None,
    dispersion: Literal["common", "gene"] = "common",
    gene_design: str = "~ 1",
    zero_design: str | None = None,
    zero_inflation: bool = True,
    offset: Any = None,
    zero_offset: Any = None,
    latent_genes: Any = "auto",
    gene_symbols: str | None = None,
    latent_design: str | None = None,
    weights_from: Literal["covariates", "latent"] = "covariates",
    store_weights: bool = True,
    layer: str | None = None,
    key_added: str | None = None,
    rng: int | np.random.Generator = 0,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit ZINB-WaVE, for observation weights and a latent embedding.

    Two models are fitted. The *weights* model has all genes and no latent factors, which would
    absorb the differences that you go on to test. The *latent* model has `n_comps` factors and
    only `latent_genes`. The model's arguments reach both; :doc:`/methods/model` has the equations.

    Parameters
    ----------
    design
        A formula over `obs` of known effects, such as ``"~ batch"``. They are removed from the
        embedding, categorical ones also within each cluster of cells, and later tests adjust for them.
        The groups to be tested need not be here.
    n_comps
        The number of latent factors; 0 skips the latent model.
    epsilon
        The ridge penalty. A number gives R's model, penalty and treatment coding, for reproducing R,
        and the embedding is then W itself. None standardises the covariates; the weights model takes
        the number of its genes, and the latent model learns from the counts both its penalty and
        whether the zero model has factors; the embedding is then drawn from its fitted values and the counts.
    dispersion
        One ``"common"`` dispersion, or one for each ``"gene"``, shrunk towards their mean.
    gene_design
        A formula over `var`, such as ``"~ log(length) + gc"``, whose effects are fitted for each
        cell. Its intercept is the cell's depth; ``"~ 0"`` leaves that to `offset`.
    zero_design
        Replaces `design` for the probability of an excess zero. ``"~ 0"`` leaves no gene-wise
        term. None is the same as `design`.
    zero_inflation
        False fits a negative binomial factor model, as NewWave does. All weights are then 1.
    offset, zero_offset
        An `obs` column or an array, added to each cell's log mu or logit pi. A cell's own
        intercepts absorb them unless ``gene_design="~ 0"``.
    latent_genes
        Genes of the latent model: a boolean `var` column's name, a mask, gene names, or None
        for all. "auto" is ``var["highly_variable"]``, else the 1,000 most variable for their mean.
    gene_symbols
        A `var` column of names by which `latent_genes` may name genes.
    latent_design
        Replaces `design` in the latent model.
    weights_from
        ``"latent"`` gives the weights model the latent model's factors, held fixed, as R does.
        Both then have R's default penalty, unless you give `epsilon`. Such weights have seen the
        groups, which makes tests of them too liberal.
    store_weights
        Whether to write the layer of weights, which tests do not need. Past 400 MB it is a lazy Dask array.
    key_added
        With ``"k"``, write ``uns["k"]``, ``layers["k_weights"]`` and ``obsm["X_k"]``.
    rng
        Seeds the starting factors, the held-out entries, and the subsample of a large fit.

    Returns
    -------
    None, or the copy. Writes ``layers["zinb_weights"]``, ``obsm["X_zinbwave"]`` (largest factor
    first), ``varm["zinbwave_loadings"]``, ``uns["zinbwave"]`` (objective, trace, convergence) and
    the parameters in `obsm` and `varm`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=2)
    >>> adata.obsm["X_zinbwave"].shape
    (700, 2)
    """
    layer = choose_layer(adata, layer)
    key = WAVE_FIT.key if key_added is None else key_added
    check_output(adata, key, copy, WAVE_FIT)
    check_whole("n_comps", n_comps, 0)
    as_in_r = epsilon is not None or weights_from == "latent"
    check_fit_size(adata.n_obs, n_comps if as_in_r else 0)
    check_choice("weights_from", weights_from, ("covariates", "latent"))
    if weights_from == "latent" and not n_comps:
        raise ValueError(
            '`weights_from="latent"` needs latent factors. Set `n_comps` above 0, or leave it out.'
        )
    arguments = ModelArguments(
        design, gene_design, zero_design, zero_inflation, offset, zero_offset, epsilon, dispersion
    )
    obs, var = loaded(adata.obs), loaded(adata.var)
    arguments.check_designs(obs, latent_design)
    generator = np.random.default_rng(rng)

    with computing(device):
        counts = read_counts(adata, layer)
        everything = select_counts(adata.obs_names, counts)
        main, fits = wave_problem(obs, var, arguments, everything, everything.genes), {}
        if n_comps:
            selection = latent_selection(
                obs.index, counts, latent_mask(adata, everything, latent_genes, gene_symbols), n_comps
            )
            arguments = replace(arguments, design=design if latent_design is None else latent_design)
            latent = wave_problem(obs, var, arguments, selection, everything.genes)
            if as_in_r:
                fits["latent"] = _fit("latent", latent, n_comps, generator)
            else:
                fits["latent"] = _fit_embedding(obs, latent, counts.cell_totals, n_comps, generator)
        if weights_from == "covariates":
            fits["weights"] = _fit("weights", main, 0, generator)
        elif len(selection.genes) == len(everything.genes) and arguments.design == design:
            fits["weights"] = fits["latent"]
        else:
            factors = fits["latent"].embedding(adata.n_obs)[everything.cells]
            fits["weights"] = _fit("weights", main, factors, generator)
        return store_fits(adata, key, counts, fits, layer, store_weights, copy)


def _fit(name: str, problem: WaveProblem, factors: int | np.ndarray, rng: np.random.Generator) -> IndexedFit:
    """`factors` is how many to find, or those to hold."""
    chosen = problem.selection
    with progress(f"ZINB-WaVE {name}", "sweeps") as bar:
        settings = replace(problem.settings, on_sweep=bar.update)
        if isinstance(factors, np.ndarray):
            fit = fit_with_fixed_factors(chosen.counts, problem.blank, factors, settings, rng)
        else:
            fit = fit_from_scratch(chosen.counts, problem.blank, factors, settings, rng)
    log(f"{name} model: objective {fit.trace[-1]:,.1f} after {len(fit.trace) - 1} sweeps")
    return IndexedFit(fit, chosen.cells, chosen.genes, problem.description)


def _fit_embedding(
    obs: pd.DataFrame, problem: WaveProblem, totals: np.ndarray, n_comps: int, rng: np.random.Generator
) -> IndexedFit:
    """`totals` are those of all cells, over all genes."""
    chosen = problem.selection
    with progress("ZINB-WaVE latent", "sweeps") as bar:
        settings = replace(problem.settings, on_sweep=bar.update)
        fit, zero_factors = fit_embedding(chosen.counts, problem.blank, n_comps, settings, rng)
    obs, depth = obs.iloc[chosen.cells], totals[chosen.cells] / np.median(totals)
    axes = estimate_axes(chosen.counts, depth, fit.model, rng)
    points = axes.positions(chosen.counts, depth, fit.model)
    record = learn_mixing(obs, problem.description["design"], points, rng)
    record["median_share"] = float(np.median(totals) / totals.sum())
    log(
        f"latent model: chose epsilon={fit.epsilon:,.0f} and {'' if zero_factors else 'no '}factors in the zero "
        f"model; objective {fit.trace[-1]:,.1f}"
    )
    choices = {"zero_factors": zero_factors, "embedding": record}
    return IndexedFit(
        fit, chosen.cells, chosen.genes, problem.description | choices, axes, mixed(obs, points, record)
    )


def store_fits(
    adata: AnnData,
    key: str,
    counts: Counts,
    fits: dict[str, IndexedFit],
    layer: str | None,
    store_weights: bool,
    copy: bool,
) -> AnnData | None:
    weights = weights_layer(counts, fits["weights"].in_adata_order(*adata.shape)) if store_weights else None
    _warn_of_faults(adata, fits, key)
    if weights is not None and weights.nbytes > max(
        MIN_REPORTED_BYTES, 2 * NONZERO_BYTES * counts.n_detected.sum()
    ):
        announce(
            f"`layers[{fit_store.weights_layer(key)!r}]` adds {size_text(weights.nbytes)} to a saved file, more than "
            "twice the sparse counts. Tests do not read it; pass `store_weights=False` to omit it."
        )
    latent = fits.get("latent")
    embedding = None if latent is None else _embedding(adata, latent)
    adata = writable(adata, copy)
    fit_store.write_fit(adata, key, counts, fits["weights"], latent, embedding, weights, {"layer": layer})
    return adata if copy else None


def _embedding(adata: AnnData, latent: IndexedFit) -> tuple[np.ndarray, np.ndarray]:
    """The cells' positions and the genes' loadings, in the AnnData's order. What was not fitted has zeros."""
    model = latent.fit.model
    points, loadings = (np.zeros((size, model.n_comps), np.float32) for size in adata.shape)
    points[latent.cells] = model.factors if latent.points is None else latent.points
    loadings[latent.genes] = model.links[0].alpha if latent.axes is None else latent.axes.loadings
    return points, loadings


def _warn_of_faults(adata: AnnData, fits: dict[str, IndexedFit], key: str) -> None:
    faults = []
    if unfinished := [name for name, placed in fits.items() if not placed.fit.converged]:
        faults.append(
            f"The {' and '.join(unfinished)} model did not converge; see the trace in `uns[{key!r}]`."
        )
    if latent := fits.get("latent"):
        if len(left_out := np.setdiff1d(np.arange(adata.n_obs), latent.cells)):
            faults.append(
                f"{len(left_out):,} cells have no counts in the latent genes, and sit at the origin of the "
                f"embedding: {listing(adata.obs_names[left_out])}."
            )
        n_collapsed = np.count_nonzero(latent.fit.model.factors.std(0) < COLLAPSED_FACTOR)
        if n_collapsed and not latent.description.get("projected"):
            faults.append(
                f"The penalty shrank {n_collapsed} of the {latent.fit.model.n_comps} latent factors to zero. Lower "
                "`n_comps` (0 gives weights alone), or leave `epsilon` at its default."
            )
    for fault in faults:
        warn(fault)
