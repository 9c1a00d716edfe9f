from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.counts import choose_layer
from .._anndata.read.genes import gene_names, is_gene
from .._anndata.read.scrate import Sample, check_margin, read_sample
from .._anndata.store import count_models as store
from .._anndata.store.kinds import COUNT_MODELS, EXPLANATION
from .._design.columns import as_list
from .._models.scrate import selection
from .._models.scrate.cells import Cells, Covariates
from .._models.scrate.families import PRIORS
from .._models.scrate.fit import FAILED, UNRELIABLE, compare_models
from .._models.scrate.verdict import Verdict
from .._runtime.arguments import check_choice, listing
from .._runtime.messages import log, progress, warn


def select_count_model(
    adata: AnnData,
    *,
    covariates: str | Sequence[str] | None = None,
    margin: float = 2,
    library_size: Any = None,
    priors: Literal["default", "scrate"] = "default",
    mask_var: Any = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    key_added: str = COUNT_MODELS.key,
    rng: int | np.random.Generator = 0,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Find which genes are zero-inflated, by scRATE's comparison of four count models (Choi et al. 2020).

    Each gene gets Bayesian Poisson (P), negative binomial (NB) and zero-inflated (ZIP, ZINB)
    regressions, with the log library size as offset. Its call is the simplest model whose expected
    log predictive density (ELPD), by leave-one-out, is within `margin` standard errors of the best.

    The calls describe the data. Do not pick each gene's test by them, as that inflates false
    positives; :func:`zinbwave.get.weights_verdict` advises for the data set as a whole.

    Parameters
    ----------
    covariates
        Columns of `obs`, or keys of `obsm`. Categorical ones get random intercepts, whose spread is
        estimated, and numeric ones get slopes. Cells that lack a label are left out.
    margin
        In standard errors: 1 for a list of candidates, 2 or 3 for proof.
        :func:`zinbwave.get.count_models` applies another without a refit.
    library_size
        An `obs` column or an array of the cells' totals. None sums `layer`, so give it if genes were removed.
    priors
        ``"scrate"`` is R's, which gives NB and ZINB different priors on the shape. The default gives them the same.
    mask_var
        The genes to fit: a boolean `var` column or array, or names. Totals are still over all genes.
        Antibodies and guides are fitted only if this asks for them.
    gene_symbols
        A `var` column of names by which `mask_var` may name genes, and by which tables and plots will.
    key_added
        With ``"k"``, write ``var["k"]``, ``varm["k"]``, ``obsm["k_cells"]`` and ``uns["k"]``.
    rng
        Shifts the lattices on which the posteriors are sampled.

    Returns
    -------
    None, or the copy. ``var["count_model"]`` holds the calls, missing for genes that have no counts
    or were not asked for. :func:`zinbwave.get.count_models` gives the rest.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.select_count_model(adata, library_size="total_counts", mask_var=["CD79A", "LYZ"])
    >>> list(adata.var["count_model"].cat.categories)
    ['P', 'NB', 'ZIP', 'ZINB']
    """
    params = _checked(adata, covariates, margin, library_size, priors, gene_symbols, layer)
    check_output(adata, key_added, copy, COUNT_MODELS)
    with computing(device):
        sample = read_sample(
            adata, params["covariates"], library_size, mask_var, gene_symbols, params["layer"]
        )
        table = _compare(adata, sample, sample.covariates, priors, np.random.default_rng(rng))

    log(str(Verdict.of(table, len(sample.cells), params["covariates"])))
    adata = writable(adata, copy)
    store.write_comparison(
        adata, key_added, table, sample.cells, sample.covariates, sample.factor_names, params
    )
    return adata if copy else None


def explain_zero_inflation(
    adata: AnnData,
    covariates: str | Sequence[str],
    *,
    margin: float = 2,
    library_size: Any = None,
    priors: Literal["default", "scrate"] = "default",
    mask_var: Any = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    key_added: str = EXPLANATION.key,
    rng: int | np.random.Generator = 0,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Ask whether covariates such as cell type explain the zero inflation (Choi et al. 2020, Table 2).

    This runs :func:`select_count_model` three times on the same cells: without the covariates, with
    them, and with them shuffled among the cells. Inflation that goes with the real labels, but stays
    with the shuffled ones, was biology and not dropout.

    Parameters
    ----------
    covariates
        Columns of `obs`, or keys of `obsm`.
    mask_var
        The genes to fit. None is the paper's choice, those seen in at least 10% of the cells.
    key_added
        With ``"k"``, write ``var["k"]`` and ``uns["k"]``, and the three comparisons under the keys
        ``"k_without"``, ``"k_with"`` and ``"k_shuffled"``.
    rng
        Draws the shuffle, and shifts the sampling lattices.
    margin, library_size, priors, gene_symbols, layer, device, copy
        As for :func:`select_count_model`.

    Returns
    -------
    None, or the copy. ``var["zero_inflation"]`` says whether a gene's inflation is ``"explained"``,
    ``"remains"`` or ``"appears"`` with the covariates, or the gene is ``"not inflated"``. See
    :func:`zinbwave.get.inflation_summary` and :func:`zinbwave.get.inflated_genes`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.explain_zero_inflation(adata, "cell_type", library_size="total_counts")
    >>> list(adata.var["zero_inflation"].cat.categories)
    ['not inflated', 'explained', 'appears', 'remains']
    """
    params = _checked(adata, covariates, margin, library_size, priors, gene_symbols, layer)
    if not params["covariates"]:
        raise ValueError(
            "`covariates` must name what might explain the zeros, such as a column of cell types."
        )
    check_output(adata, key_added, copy, EXPLANATION)
    for run in store.RUNS:
        check_output(adata, store.run_key(key_added, run), copy, COUNT_MODELS)

    generator = np.random.default_rng(rng)
    with computing(device):
        least_share = selection.COMMON_SHARE if mask_var is None else 0
        sample = read_sample(
            adata, params["covariates"], library_size, mask_var, gene_symbols, params["layer"], least_share
        )
        shuffled = sample.covariates.shuffled(adata.obs_names[sample.cells].to_numpy(str), generator)
        runs = dict(
            zip(store.RUNS, (sample.covariates.depth_only(), sample.covariates, shuffled), strict=True)
        )
        tables = {run: _compare(adata, sample, given, priors, generator) for run, given in runs.items()}

    outcomes = store.outcome_labels(tables, margin)
    for outcome in ("explained", "remains", "appears"):
        log(f"zero inflation {outcome}: {listing(gene_names(adata, gene_symbols)[outcomes == outcome])}")
    log(str(Verdict.of(tables["with"], len(sample.cells), params["covariates"])))
    adata = writable(adata, copy)
    for run, given in runs.items():
        names = {"without": [], "shuffled": [f"shuffled {name}" for name in params["covariates"]]}
        own = params | {"covariates": names.get(run, params["covariates"])}
        store.write_comparison(
            adata, store.run_key(key_added, run), tables[run], sample.cells, given, sample.factor_names, own
        )
    store.write_explanation(adata, key_added, outcomes, params)
    return adata if copy else None


def _checked(
    adata: AnnData,
    covariates: Any,
    margin: float,
    library_size: Any,
    priors: str,
    gene_symbols: str | None,
    layer: str | None,
) -> dict[str, Any]:
    """The arguments, as they are stored."""
    layer = choose_layer(adata, layer)
    check_margin(margin)
    check_choice("priors", priors, PRIORS)
    gene_names(adata, gene_symbols)
    return {
        "covariates": as_list(covariates),
        "margin": float(margin),
        "library_size": library_size if library_size is None or isinstance(library_size, str) else "array",
        "priors": priors,
        "gene_symbols": gene_symbols,
        "layer": layer,
    }


def _compare(
    adata: AnnData, sample: Sample, covariates: Covariates, priors: str, generator: np.random.Generator
) -> pd.DataFrame:
    """A row for every gene of the AnnData."""
    has_counts = sample.counts.gene_totals > 0
    genes, cells = np.flatnonzero(sample.chosen & has_counts), Cells.of(covariates)
    with progress("Count models", "genes", len(genes)) as bar:
        columns = compare_models(sample.counts, genes, cells, priors, generator, bar.update)
    status = np.where(has_counts | ~(is_gene(adata) | sample.chosen), "not selected", "no counts").astype(
        object
    )
    status[genes] = columns.pop("status")
    table = pd.DataFrame(columns, index=genes, dtype=float).reindex(range(adata.n_vars))
    if (failed := status == FAILED).any():
        warn(f"The count models could not be fitted to {listing(adata.var_names[failed])}.")
    if (unreliable := status == UNRELIABLE).any():
        log(f"the ELPDs of {unreliable.sum():,} genes are unreliable; see their `status`")
    return table.assign(status=pd.Categorical(status), total=sample.counts.gene_totals)
