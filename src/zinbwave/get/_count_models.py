from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.read.genes import gene_names, inherited_symbols
from .._anndata.read.scrate import check_margin, chosen_margin
from .._anndata.store import count_models as store
from .._anndata.store.kinds import COUNT_MODELS, EXPLANATION
from .._models.scrate.families import MODELS
from .._models.scrate.selection import INFLATED
from .._models.scrate.verdict import Verdict


def count_models(
    adata: AnnData,
    margin: float | None = None,
    *,
    gene_symbols: str | None = None,
    key: str = COUNT_MODELS.key,
) -> pd.DataFrame:
    """The results of :func:`zinbwave.tl.select_count_model`: a row for each gene.

    Parameters
    ----------
    adata
        An object on which the models were compared.
    margin
        Call the `model` at this many standard errors, without a refit. None is the fit's margin.
    gene_symbols
        A `var` column of names to add as the first column. None is the fit's.

    Returns
    -------
    A new table, whose columns are described in :doc:`/reference/stored`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.select_count_model(adata, library_size="total_counts", mask_var=["LYZ"])
    >>> gene = zw.get.count_models(adata, margin=1).loc["LYZ"]
    >>> bool(gene["elpd_NB"] > gene["elpd_P"])
    True
    """
    params = COUNT_MODELS.read(adata, key)["params"]
    margin = chosen_margin(margin, params)
    table = store.read_table(adata, key)
    leading = [f"{label}_{name}" for label in ("elpd", "se") for name in MODELS]
    table = table[["status", *leading, *table.columns.drop(["status", *leading])]]
    table.insert(0, "model", store.calls(table, margin))
    return _with_symbols(adata, table, inherited_symbols(adata, gene_symbols, params))


def _with_symbols(adata: AnnData, table: pd.DataFrame, gene_symbols: str | None) -> pd.DataFrame:
    if gene_symbols is not None:
        table.insert(0, gene_symbols, gene_names(adata, gene_symbols))
    return table


def weights_verdict(adata: AnnData, *, key: str | None = None) -> Verdict:
    """Say whether zero inflation remains after depth and the covariates, and so whether weights should help.

    The rule, and the simulations that it rests on, are in :doc:`/methods/count-models`. Give the fit
    the groups that you mean to test as covariates, or their markers count as inflated.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.select_count_model` or
        :func:`zinbwave.tl.explain_zero_inflation` has run.
    key
        The `key_added` of either. None is the default key of the first, else of the second.

    Returns
    -------
    A record that prints as plain words. Its `verdict` is ``"weights help"``, ``"weights are not needed"``
    or ``"cannot tell"``. It also has `weights_help` and `inflation_remains` (true or false), `n_cells`,
    `covariates`, `n_genes`, `n_inflated`, `inflated_share` and `excess_share`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :200].copy()
    >>> zw.tl.select_count_model(adata, covariates="cell_type", library_size="total_counts")
    >>> zw.get.weights_verdict(adata).weights_help
    False
    """
    key = store.verdict_key(adata, key)
    record = COUNT_MODELS.read(adata, key)
    return Verdict.of(
        store.read_table(adata, key), int(record["n_cells"]), list(record["params"]["covariates"])
    )


def inflation_summary(
    adata: AnnData, margins: float | Sequence[float] = (0, 1, 2, 3), *, key: str = EXPLANATION.key
) -> pd.DataFrame:
    """Count the genes that each model takes without the covariates, with them, and with them shuffled.

    This is Table 2 of Choi et al. (2020).

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.explain_zero_inflation` has run.
    margins
        In standard errors.
    key
        Its `key_added`.

    Returns
    -------
    A row for each run and margin, with a column for each model, and `inflated` for ZIP and ZINB together.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.explain_zero_inflation(adata, "cell_type", library_size="total_counts")
    >>> list(zw.get.inflation_summary(adata, 2).index)
    [('without', 2), ('with', 2), ('shuffled', 2)]
    """
    _, tables = store.read_explanation(adata, key)
    rows = {}
    for run, table in tables.items():
        for margin in np.atleast_1d(margins).tolist():
            check_margin(margin)
            rows[run, margin] = store.calls(table, margin).value_counts().to_numpy()
    summary = pd.DataFrame(
        list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["covariates", "margin"]), list(MODELS)
    )
    return summary.assign(inflated=summary[list(INFLATED)].sum(axis=1))


def inflated_genes(
    adata: AnnData,
    margin: float | None = None,
    *,
    gene_symbols: str | None = None,
    key: str = EXPLANATION.key,
) -> pd.DataFrame:
    """Name the genes whose zero inflation the covariates explain, and those in which it remains.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.explain_zero_inflation` has run.
    gene_symbols
        A `var` column of names to add as the first column. None is the fit's.
    key
        Its `key_added`.

    Returns
    -------
    A row for each gene that is inflated without the covariates or with them: its `outcome`
    (``"explained"``, ``"appears"`` or ``"remains"``), and its model and the ZINB's pi in each run.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.explain_zero_inflation(adata, "cell_type", library_size="total_counts")
    >>> list(zw.get.inflated_genes(adata).columns[:4])
    ['outcome', 'model_without', 'model_with', 'model_shuffled']
    """
    params, tables = store.read_explanation(adata, key)
    margin = chosen_margin(margin, params)
    columns = {"outcome": store.outcome_labels(tables, margin)}
    columns |= {f"model_{run}": store.calls(table, margin) for run, table in tables.items()}
    columns |= {f"pi_{run}": table["pi_ZINB"].to_numpy() for run, table in tables.items()}
    genes = _with_symbols(
        adata, pd.DataFrame(columns, adata.var_names), inherited_symbols(adata, gene_symbols, params)
    )
    return genes[columns["outcome"].codes > 0].sort_values(["outcome", "pi_without"], ascending=False)
