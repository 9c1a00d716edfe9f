from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.read.annotations import read_column
from .._anndata.read.de_results import StoredTests, read_tests, reference_labels
from .._anndata.store.de_results import read_labels
from .._anndata.store.kinds import DE_TESTS
from .._design.columns import as_labels, as_list
from .._design.formulas import trusted_formula
from ._rank_genes_weighted import rank_genes_weighted

#: The arguments that the check takes from the test as they are.
REPEATED = (
    "method", "test", "weights", "calibrate", "covariates", "split_by", "conserved_in", "lfc_threshold", "size_factors",
    "gene_symbols", "layer", "fit_key",
)  # fmt: skip


def check_calibration(
    adata: AnnData,
    guide_key: str | None = None,
    *,
    controls: Any = None,
    key: str = DE_TESTS.key,
    key_added: str = "check_calibration",
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Repeat a screen's test on its control guides, where every discovery is false.

    Each is tested against the other controls, with the test's method, covariates and genes; against the rest, if that
    was the test's reference. Look at the result with :func:`zinbwave.pl.check_calibration`.

    Parameters
    ----------
    adata
        An object that :func:`rank_genes_weighted` has tested.
    guide_key
        The `obs` column of the guides, if the test was of their targets. None is the test's `groupby`.
    controls
        The control guides. None takes those that are found in the test's reference alone.
    key
        The test's `key_added`.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``, a test like any other, which :func:`zinbwave.get.de_table` reads.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["guide"] = ["a", "b", "control 1", "control 2", "control 3"] * 140
    >>> zw.tl.rank_genes_weighted(adata, "guide", reference=["control 1", "control 2", "control 3"])
    >>> zw.tl.check_calibration(adata)
    >>> zw.get.de_table(adata, key="check_calibration")["group"].nunique()
    3
    """
    tested = read_tests(adata, key)
    params, references = tested.params, reference_labels(tested.params)
    groupby = params["column"] or params.get("membership")
    if groupby is None or params["sample_key"] is not None or key == key_added:
        raise ValueError(
            f"`uns[{key!r}]` must be a test of groups of cells, under another key than `key_added`. For other tests, "
            "`zw.tl.mock_null` draws groups at random."
        )
    if params.get("size_factors") == "given":
        raise ValueError(
            "The test's size factors were an array, and are not stored. Pass them as an `obs` column."
        )
    if len(
        controls := as_list(_in_reference(adata, guide_key, tested) if controls is None else controls)
    ) < 1 + bool(references):
        raise ValueError(
            "The check needs two control guides or more. Name them in `controls`; or if the test was of targets, name "
            "the guides' column in `guide_key`."
        )
    return rank_genes_weighted(
        adata,
        guide_key or groupby,
        groups=controls,
        reference=controls if references else "rest",
        clustered=False,
        design=params["design"] and trusted_formula(params["design"], key),
        sample_key=False,
        mask_var=_reported_genes(adata, tested),
        fdr_over="all",
        group_names=params.get("group_names") if guide_key in (None, groupby) else None,
        key_added=key_added,
        device=device,
        copy=copy,
        **{name: params[name] for name in REPEATED if name in params},
    )


def _in_reference(adata: AnnData, guide_key: str | None, tested: StoredTests) -> list[str]:
    """The guides all of whose labelled cells, two or more, were in the reference."""
    params, then = tested.record["params"], read_labels(adata, tested.record)
    if params["column"] is None:
        return reference_labels(params)
    guides = as_labels(read_column(adata.obs, guide_key or params["column"], "guide_key"))
    targets = as_labels(
        read_column(adata.obs, params["column"], "groupby") if then is None else then["group"]
    )
    inside = pd.Series(targets.isin(reference_labels(params)))[targets.notna()].groupby(
        guides[targets.notna()], observed=True
    )
    return list(inside.all().index[inside.all() & (inside.size() > 1)])


def _reported_genes(adata: AnnData, tested: StoredTests) -> np.ndarray | None:
    """None for all."""
    rows = tested.whole(np.arange(len(tested.tests) if tested.params.get("pairs") else 1))
    if rows["names"].isna().any():
        raise ValueError(
            "scanpy's filter has removed genes from this test. Give the `key` of the whole test."
        )
    mask = adata.var_names.isin(rows.loc[rows["status"] != "not a gene", "names"].unique())
    return None if mask.all() else mask
