"""The cells or samples that a result was tested on, from which the correlation of its genes is measured."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._de.sets.correlation import Replicates
from ..._design.columns import as_labels, as_list, label_text
from ..._design.replicate_design import Columns, of_cells, of_samples
from ..._matrix.counts import Counts
from ..._runtime.messages import log, warn
from ..store import de_results as de_store
from .annotations import layer_names, read_annotations
from .any_results import MethodResults
from .counts import choose_layer, read_counts, read_values
from .de_results import cells_of_tests, read_tests, reference_labels
from .fit import counts_layer

type Shared = tuple[list[str], Replicates | None]


def read_replicates(adata: AnnData, method: MethodResults, labels: Sequence[str]) -> Iterator[Shared]:
    """The labels of tests that share their replicates, with those; or with None if the object does not hold them."""
    if method.key is not None:
        yield from _of_our_tests(adata, method.key, labels)
        return
    values, obs, params = (
        _any_values(adata, None, method.params.get("layer")),
        read_annotations(adata).obs,
        method.params,
    )
    if values is None:
        yield list(labels), None
        return
    if (groupby := params.get("groupby")) not in obs:
        log(f"the cells of {method.name!r} are not known, so correlations are those of all cells")
        places = np.full(adata.n_obs, len(labels))
    else:
        cells = as_labels(obs[groupby])
        places = pd.Index(labels).get_indexer(cells)
        compared = (
            cells.notna() if params["reference"] == "rest" else cells == label_text(params["reference"])
        )
        places = np.where((places < 0) & compared, len(labels), places)
    pairwise = params.get("reference", "rest") != "rest"
    for chosen, replicates in of_cells(*values, Columns(obs, {}, []), places, len(labels), pairwise, False):
        yield [labels[index] for index in chosen], replicates


def _any_values(adata: AnnData, of_counts: str | None, of_values: str | None) -> tuple[Counts, bool] | None:
    """The counts, else normalised values; and whether they are counts."""
    try:
        return read_counts(adata, choose_layer(adata, of_counts), True), True
    except ValueError:
        pass
    try:
        return Counts(read_values(adata, of_values)), False
    except ValueError:
        if adata.raw is None or not adata.var_names.isin(adata.raw.var_names).all():
            return None
    return _any_values(AnnData(adata.raw[:, adata.var_names].X), None, None)


def _of_our_tests(adata: AnnData, key: str, labels: Sequence[str]) -> Iterator[Shared]:
    tested = read_tests(adata, key)
    params, tests = tested.params, tested.tests
    if not de_store.is_current(adata, key):
        warn(
            f"The cells have changed since `uns[{key!r}]`, so the genes' correlations may differ from those in the test. "
            "Run `zw.tl.gsea` before you subset them, or run `zw.tl.rank_genes_weighted` again."
        )
    layer = params["layer"] if params["layer"] in ("X", *layer_names(adata)) else None
    values = _any_values(adata, counts_layer(adata, layer, params["fit_key"]), None)
    if values is None or not (values[1] or params["sample_key"] is None):  # only counts can be summed
        yield list(labels), None
        return
    adjusted = [*as_list(params["adjusted_for"]), *as_list(params.get("conserved_in"))]
    annotations = read_annotations(adata, adjusted)
    formula = params["design"] if params["column"] is None else None
    columns = Columns(annotations.obs, annotations.obsm, adjusted, formula)
    splits = tests["split"] if "split" in tests else pd.Series([None] * len(tests))
    names = np.array(list(map(de_store.joint_label, splits, tests["group"], strict=True)), object)
    wanted, pairwise = np.flatnonzero(pd.Index(names).isin(labels)), params["column"] is not None
    # Groups that are part of the reference are each tested against the rest of it.
    pairwise &= bool(references := reference_labels(params)) and not tests["group"].isin(references).any()
    for split in splits.iloc[wanted].unique():
        chosen = wanted if split is None else wanted[splits.iloc[wanted] == split]
        if params["column"] is not None:
            places = cells_of_tests(adata, key, tested, chosen)
        else:  # a formula's contrasts, or groups that share cells
            inside = True if split is None else annotations.labels(params["split_by"], "split_by") == split
            places = np.where(inside & np.ones(adata.n_obs, bool), len(chosen), -1)
        if params["sample_key"] is None:
            found = of_cells(*values, columns, places, len(chosen), pairwise, True)
        else:
            samples = annotations.labels(params["sample_key"], "sample_key").codes
            own = list(tests["group"].iloc[chosen])
            found = of_samples(values[0], columns, places, own, pairwise, samples, params.get("min_cells", 0))
        for shared, replicates in found:
            yield list(names[chosen[shared]]), replicates
