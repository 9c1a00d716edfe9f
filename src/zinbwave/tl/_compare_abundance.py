from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.annotations import read_annotations
from .._anndata.store.abundance import ABUNDANCE, write_abundance
from .._de.abundance import AbundanceTests, compare_proportions
from .._design.abundance import count_cells
from .._design.columns import as_list, known_labels
from .._design.factors import NotEstimableError
from .._numerics.pvalues import benjamini_hochberg, signed_z
from .._runtime.arguments import listing
from .._runtime.messages import progress, warn


def compare_abundance(
    adata: AnnData,
    cell_type_key: str,
    *,
    groupby: str,
    sample_key: str,
    reference: Any = None,
    covariates: str | Sequence[str] | None = None,
    baseline_types: Any = None,
    key_added: str = ABUNDANCE.key,
    copy: bool = False,
) -> AnnData | None:
    """Test whether the proportions of cell types differ between groups of samples.

    Proportions add up to 1, so one type's change moves all others. Each type is therefore compared with a baseline
    of types that do not change, on the assumption that most do not (:doc:`/methods/study`).

    Parameters
    ----------
    adata
        An object with a row for each cell. Only `obs` is read, and unlabelled cells are left out.
    cell_type_key
        The `obs` column of the cell types.
    groupby
        The `obs` column of the conditions. Each is compared with the reference.
    sample_key
        The `obs` column of the donors or samples. If most have cells on both sides, the test is paired.
    reference
        A group, or a list of them. None is the first category.
    covariates
        `obs` columns to adjust for. A numeric one is averaged over each sample's cells.
    baseline_types
        Cell types that are known not to change. None chooses them from the data, which cannot tell which of only
        two types has changed.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``, for :func:`zinbwave.get.abundance_table` and
    :func:`zinbwave.pl.abundance`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> adata = adata[~(adata.obs["arm"] & (adata.obs["cell_type"] == "CD19+ B"))].copy()
    >>> zw.tl.compare_abundance(adata, "cell_type", groupby="arm", sample_key="donor")
    >>> zw.get.abundance_table(adata).query("pvals_adj < 0.05")["names"].to_list()
    ['CD19+ B']
    """
    annotations = read_annotations(adata, covariates)
    check_output(adata, key_added, copy, ABUNDANCE)
    samples = count_cells(annotations, cell_type_key, groupby, sample_key, covariates)
    groups, references = samples.split_groups(reference)
    is_baseline = None
    if baseline_types is not None:
        is_baseline = samples.cell_types.isin(
            known_labels("baseline_types", baseline_types, samples.cell_types)
        )
        if not is_baseline.any():
            raise ValueError("`baseline_types` must name at least one cell type, or be None.")

    tables, errors = [], {}
    with computing(None), progress("abundance", "comparisons", len(groups)) as bar:
        for group in groups:
            try:
                rows, design = samples.build_design(group, references)
            except NotEstimableError as error:
                errors[group] = error
                continue
            tests = compare_proportions(samples.counts[rows], design, is_baseline)
            tables.append(
                _build_table(group, samples.cell_types, samples.counts[rows], design.in_group, tests)
            )
            bar.update()
    for first_error in list(errors.values())[:1]:
        if not tables:
            raise first_error
        warn(f"The groups {listing(errors)} were not tested. {first_error}")

    params = {
        "cell_type_key": cell_type_key,
        "groupby": groupby,
        "sample_key": sample_key,
        "references": np.array(references, object),
        "covariates": np.array(as_list(covariates), object),
    }
    adata = writable(adata, copy)
    write_abundance(adata, key_added, pd.concat(tables, ignore_index=True), samples, params)
    return adata if copy else None


def _build_table(
    group: str, cell_types: pd.Index, counts: np.ndarray, in_group: np.ndarray, tests: AbundanceTests
) -> pd.DataFrame:
    proportions, pvalues = counts / counts.sum(1, keepdims=True), np.exp(tests.log_p)
    table = pd.DataFrame(
        {
            "group": group,
            "names": cell_types,
            "scores": signed_z(tests.log_p, tests.log_fold_change),
            "logfoldchanges": tests.log_fold_change / np.log(2),
            "lfc_se": tests.standard_error / np.log(2),
            "pvals": pvalues,
            "pvals_adj": benjamini_hochberg(pvalues),
            "proportion_group": proportions[in_group].mean(0),
            "proportion_reference": proportions[~in_group].mean(0),
            "is_baseline": tests.is_baseline,
        }
    )
    return table.sort_values("scores", ascending=False, kind="stable")
