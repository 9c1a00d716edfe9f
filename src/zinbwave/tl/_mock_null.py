from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.call import check_output, computing, writable
from .._anndata.read.annotations import read_annotations
from .._anndata.read.dataset import read_dataset
from .._anndata.read.depths import use_whole_cell_depths
from .._anndata.read.fit import counts_layer
from .._anndata.read.genes import check_unique_genes
from .._anndata.store.kinds import MOCK_NULL, WAVE_FIT
from .._de.engines import ENGINES, Method, choose_method, from_fit
from .._de.run import resolve_weights, run_tests
from .._design.arguments import DesignArguments
from .._design.columns import as_labels, as_list, check_complete, column
from .._design.dataset import Dataset
from .._design.plan import Plan
from .._matrix.counts import Counts
from .._matrix.selection import select
from .._models.size_factors import log_normalised
from .._runtime.arguments import check_choice, check_whole, listing
from .._runtime.messages import progress

SCANPY_METHODS = ("wilcoxon", "t-test")
SETTINGS = ("method", "test", "weights", "calibrate", "size_factors")
PAPERS_GROUP_SIZE = 45
LABEL = "mock group"


def mock_null(
    adata: AnnData,
    *,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("zinb", "edger"),
    n_draws: int = 30,
    sizes: tuple[int, int] | None = None,
    batch_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    design: str | None = None,
    min_cells: int = 8,
    layer: str | None = None,
    fit_key: str = WAVE_FIT.key,
    key_added: str = MOCK_NULL.key,
    rng: int | np.random.Generator = 0,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Test random groups of your own cells against each other, where every discovery is false.

    These are the mock comparisons of Van den Berge et al. (2018). Read them with
    :func:`zinbwave.metrics.pcer`, :func:`zinbwave.pl.pcer` and :func:`zinbwave.pl.pvalue_histograms`.

    Parameters
    ----------
    adata
        Cells x genes, fitted if an uncalibrated method uses the fit.
    methods
        Names of methods, ours or scanpy's ``"wilcoxon"`` and ``"t-test"``. Or a mapping from a label to
        arguments of :func:`rank_genes_weighted`: `method`, `test`, `weights`, `calibrate`, `size_factors`.
    n_draws
        The number of mock comparisons. Every method sees the same ones.
    sizes
        Cells in the two groups. None is 45 each, as in the paper, or half of the cells if that is fewer.
    batch_key
        An `obs` column. The groups then draw on its levels in the same proportions, and it is a covariate.
    covariates, design
        As in :func:`rank_genes_weighted`. scanpy's methods take none.
    min_cells
        Count only the genes that are seen in this many of a draw's cells.
    layer, fit_key, device, copy
        As in :func:`rank_genes_weighted`.
    rng
        A seed or a generator for the random groups.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> methods = {"default": {}, "published": {"method": "edger", "calibrate": False}}
    >>> zw.tl.mock_null(adata, methods=methods, n_draws=2)
    >>> zw.metrics.pcer(adata)["method"].to_list()
    ['default', 'default', 'published', 'published']
    """
    layer = counts_layer(adata, layer, fit_key)
    check_output(adata, key_added, copy, MOCK_NULL)
    check_unique_genes(adata)
    settings = _settings(adata, methods, fit_key)
    check_whole("n_draws", n_draws, 1)
    check_whole("min_cells", min_cells, 0)
    sizes = _sizes(adata, sizes)
    annotations, batches = read_annotations(adata, covariates, fit_key), np.zeros(adata.n_obs, int)
    DesignArguments(None, design, covariates).check_constants(annotations, np.ones(adata.n_obs, bool))
    obs = annotations.obs
    if batch_key is not None:
        check_complete(column(obs, batch_key, "batch_key"))
        obs = obs.assign(**{batch_key: as_labels(obs[batch_key])})
        batches = obs[batch_key].cat.codes.to_numpy()
        if covariates is None:
            design = f"{design or annotations.fitted_formula()} + `{batch_key}`"
        else:
            covariates = [*as_list(covariates), batch_key]
    asked, generator = DesignArguments(LABEL, design, covariates, groups="first"), np.random.default_rng(rng)

    pvalues = {label: np.full((n_draws, adata.n_vars), np.nan) for label in settings}
    with computing(device), progress("mock comparisons", "draws", n_draws) as bar:
        weights = {
            label: None if given.get("method") in SCANPY_METHODS else given.get("weights", "auto")
            for label, given in settings.items()
        }
        datasets = {
            each: read_dataset(adata, layer, fit_key, each, None) for each in dict.fromkeys(weights.values())
        }
        datasets = {
            name: use_whole_cell_depths(adata, dataset, fit_key)[0] for name, dataset in datasets.items()
        }
        counts = next(iter(datasets.values())).counts
        order = select(obs.index, counts).cells
        for draw in range(n_draws):
            cells, in_first = _random_groups(order, batches[order], sizes, generator)
            drawn, labels = Counts(counts.matrix[cells]), np.where(in_first, "first", "second")
            if not (seen := drawn.n_detected >= max(min_cells, 1)).any():
                raise ValueError(
                    f"No gene is seen in {min_cells} of a draw's {len(cells)} cells. Lower `min_cells`."
                )
            of_draw = obs.assign(**{LABEL: pd.Series(labels, cells).reindex(range(len(obs))).to_numpy()})
            for label, given in settings.items():
                if given.get("method") in SCANPY_METHODS:
                    found = _scanpy_pvalues(drawn, labels, given["method"])
                else:
                    dataset = datasets[weights[label]]
                    dataset = replace(dataset, size_factors=given.get("size_factors") or dataset.size_factors)
                    found = _own_pvalues(
                        Plan(annotations._replace(obs=of_draw), asked, _method(given)),
                        dataset,
                        _method(given),
                    )
                pvalues[label][draw, seen] = found[seen]
            bar.update()

    adata = writable(adata, copy)
    params = {"sizes": np.array(sizes), "batch_key": batch_key, "min_cells": min_cells, "layer": layer}
    # The methods' names are values, as they may hold "/".
    record = {
        "methods": np.array(list(pvalues), object),
        "pvals": np.array(list(pvalues.values()), np.float32),
    }
    adata.uns[key_added] = MOCK_NULL.stamped(
        {"params": params, "names": adata.var_names.to_numpy(object), **record}
    )
    return adata if copy else None


def _settings(adata: AnnData, methods: Any, fit_key: str) -> dict[str, dict[str, Any]]:
    if not isinstance(methods, Mapping):
        methods = {name: {"method": name} for name in as_list(methods)}
    if not methods:
        raise ValueError("`methods` must name at least one method.")
    for label, given in methods.items():
        if not isinstance(given, Mapping) or set(given) - set(SETTINGS):
            raise ValueError(f"`methods[{label!r}]` must be a mapping with keys among {listing(SETTINGS)}.")
        if (name := given.get("method")) is not None:
            check_choice("methods", name, [*ENGINES, *SCANPY_METHODS])
        for argument, what in (
            ("size_factors", "name a column of `obs`"),
            ("weights", 'be "auto", None or the name of a layer'),
        ):
            if not isinstance(given.get(argument), str | None):
                raise ValueError(f"`{argument}` in `methods[{label!r}]` must {what}.")
        is_published = name not in SCANPY_METHODS and not _method(given).calibrate
        if is_published and from_fit(given.get("weights", "auto")):
            WAVE_FIT.read(adata, fit_key)
    return {str(label): dict(given) for label, given in methods.items()}


def _method(given: Mapping[str, Any]) -> Method:
    return choose_method(
        given.get("method"), given.get("test"), given.get("weights", "auto"), given.get("calibrate")
    )


def _sizes(adata: AnnData, sizes: Any) -> tuple[int, int]:
    if sizes is None:
        sizes = (min(PAPERS_GROUP_SIZE, adata.n_obs // 2),) * 2
    whole = np.shape(sizes) == (2,) and all(isinstance(size, Integral) for size in sizes)
    if not whole or min(sizes) < 2 or sum(sizes) > adata.n_obs:
        raise ValueError(
            f"`sizes` must be two whole numbers of 2 or more, within the {adata.n_obs} cells; got {sizes!r}."
        )
    return int(sizes[0]), int(sizes[1])


def _random_groups(
    cells: np.ndarray, batches: np.ndarray, sizes: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Positions of a draw's cells, and which are in the first group.

    Both are even steps along a list that is shuffled within batches, so each batch has its share.
    """

    def even_steps(chosen: int, total: int) -> np.ndarray:
        return np.diff(np.floor(rng.random() + np.arange(total + 1) * chosen / total)) > 0

    drawn = cells[np.lexsort((rng.random(len(cells)), batches))][even_steps(sum(sizes), len(cells))]
    return drawn, even_steps(sizes[0], len(drawn))


def _own_pvalues(plan: Plan, dataset: Dataset, method: Method) -> np.ndarray:
    (analysis,) = plan.analyses(dataset)
    (experiment,) = resolve_weights([(analysis.experiment, analysis.comparisons)], method)
    ((_, get_result),) = run_tests(experiment, analysis.comparisons, method)
    result, pvalues = get_result(), np.full(dataset.counts.n_genes, np.nan)
    pvalues[result.genes] = result.columns["pvals"]
    return pvalues


def _scanpy_pvalues(counts: Counts, labels: np.ndarray, method: str) -> np.ndarray:
    import scanpy as sc  # slow to import, and needed only here
    from anndata.acc import A

    logged = AnnData(sparse.csr_matrix(log_normalised(counts)))
    logged.obs[LABEL] = pd.Categorical(labels)
    # A column's plain name means something else under scanpy's coming defaults.
    sc.tl.rank_genes_groups(logged, A.obs[LABEL], groups=["first"], reference="second", method=method)
    return (
        sc.get.rank_genes_groups_df(logged, "first").set_index("names")["pvals"][logged.var_names].to_numpy()
    )
