from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.annotations import read_annotations
from .._anndata.read.dataset import read_dataset, read_table_options
from .._anndata.read.depths import use_whole_cell_depths
from .._anndata.read.fit import counts_layer
from .._anndata.read.genes import gene_names
from .._anndata.read.screens import read_membership
from .._anndata.store import de_results as de_store
from .._anndata.store.kinds import DE_TESTS
from .._de.engines import choose_method, from_fit
from .._de.table import LEAST_TOTAL, filtering_level, run_analyses, warn_of_unconfirmed
from .._design.arguments import DesignArguments
from .._design.clusterings import choose_clustering
from .._design.decisions import (
    announce_cross_fitting,
    announce_dropped_samples,
    announce_model,
    announce_unit,
)
from .._design.plan import Plan
from .._design.replicates import choose_replicates
from .._runtime.arguments import check_choice, check_number, check_whole


def rank_genes_weighted(
    adata: AnnData,
    groupby: str | None = None,
    *,
    method: Literal["zinb", "edger", "deseq2", "voom"] | None = None,
    groups: Any = "all",
    reference: Any = "rest",
    clustered: bool | None = None,
    lfc_threshold: float = 0.0,
    conserved_in: str | None = None,
    covariates: str | Sequence[str] | None = None,
    design: str | None = None,
    contrast: Any = None,
    sample_key: str | Literal[False] | None = None,
    min_cells: int = 10,
    split_by: str | None = None,
    test: str | None = None,
    weights: str | None = "auto",
    calibrate: bool | None = None,
    shrink_lfc: bool = False,
    independent_filtering: bool | float | None = None,
    size_factors: Any = None,
    mask_var: Any = None,
    pairs: Any = None,
    fdr_over: Literal["group", "all"] = "group",
    group_names: Sequence[str] | None = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    fit_key: str = "zinbwave",
    key_added: str = DE_TESTS.key,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Test genes for differential expression, allowing for excess zeros.

    Columns, layers and masks may also be given as accessors, such as ``A.obs["leiden"]``.

    Parameters
    ----------
    groupby
        The `obs` column of the groups. None takes the only one of ``leiden`` and ``louvain``, else
        the only categorical column. Unlabelled cells are left out. For cells that belong to several groups, the key
        of a sparse cells x groups matrix of 0 and 1 in `obsm` (:doc:`/guide/screens`).
    method
        ``"zinb"``, our own score test (:doc:`/methods/tests`); or ``"edger"``, ``"deseq2"`` or ``"voom"``. In a calibrated
        test of cells, those give `statistic`, `pvals_asymptotic` and `dispersion`, beside the score test's p-values and
        fold changes. None is ``"zinb"``; or ``"edger"`` if `weights` names a layer, across samples, or with both
        ``weights=None`` and ``calibrate=False``.
    groups
        The groups to test.
    reference
        ``"rest"`` compares each group with all other cells pooled; a label, or a list of them, with those groups' cells.
        ``"each"`` finds specific markers, which differ one way from every other group. If `groups` lie within the
        list, each is compared with the others in it. Under ``"each"``, a group with very few counts is no
        reference for the others, and a warning names it. Without calibration, a test against a label is a contrast in one
        model of all the groups.
    clustered
        Whether the labels were made from these counts. If so, they are cross-fitted: each gene is tested against labels
        predicted from other genes (:doc:`/guide/markers`). None is True for clusterings, and for labels that a stored
        clustering, graph or embedding reproduces (:doc:`/methods/defaults`); but not with ``calibrate=False``.
    lfc_threshold
        Test whether the absolute log2 fold change exceeds this.
    conserved_in
        An `obs` column, such as the condition. A gene must then differ one way in each of its levels.
    covariates
        `obs` columns and `obsm` keys to adjust for. None takes the other terms of the fit's design,
        unless `design` is given.
    design
        A formula over `obs`, such as ``"~ batch + genotype * treatment + bs(age, df=3)"``
        (:doc:`/guide/conditions`). With `groupby`, its other terms are covariates. A term
        ``(1 | donor)`` means ``sample_key="donor"``.
    contrast
        What to test in `design`: a coefficient's name, an expression of them, a vector, or a term's name
        for the whole term. A 2-D array, or expressions with commas between them, make one joint test; a list or
        a mapping makes a test of each. None is the last term.
    sample_key
        The `obs` column of the donors or samples that are the replicates (:doc:`/guide/conditions`). None chooses
        from the structure of `obs` (:doc:`/methods/defaults`), and raises if that is ambiguous; with
        ``calibrate=False`` it tests cells. False tests cells.
    min_cells
        A sample with fewer cells in a tested group is left out, and named.
    split_by
        An `obs` column, such as the cell type, in each level of which the test is repeated.
    test
        For ``"zinb"``: ``"mean"`` (the default), ``"zero"`` for the zero probability, or ``"both"``.
        For ``"edger"``: ``"f"`` (the default), with weighted degrees of freedom, ``"lrt"``, or ``"ql"``, the
        quasi-likelihood F (the default for samples). For ``"deseq2"``: ``"lrt"`` (the default) or ``"wald"``.
        For these two it sets `statistic` and `pvals_asymptotic`; the calibrated p-value rests on the scores.
    weights
        ``"auto"`` decides from the counts whether there are excess zeros, and uses ZINB weights only then; it needs no
        stored fit. A layer's name takes its weights as they stand. None gives the unweighted test.
        ``calibrate=False`` takes the weights of the stored fit.
    calibrate
        By default the p-values of cells are those of resampled labels (:doc:`/methods/tests`). False gives the
        published method, or for ``"zinb"`` a likelihood ratio test in each gene's own zero-inflated model.
        Those p-values are too small on real cells, and on UMI counts the weights can hide markers.
        Across samples, False gives the published method on all genes, and True resamples the samples' labels.
    shrink_lfc
        Shrink uncertain fold changes towards 0, by empirical Bayes. No p-value changes.
    independent_filtering
        Leave the least abundant genes out of `pvals_adj`, as far as that brings more discoveries at an FDR of
        0.05, or at the FDR given. None does so across samples, where it always leaves out genes with under 16 counts.
    size_factors
        An `obs` column or an array, proportional to each cell's depth. None estimates them; an object that was cut to
        a few genes takes its stored totals (:doc:`/reference/inputs`). A sample's is the sum of its cells'.
    mask_var
        The genes to report and adjust: a boolean `var` column's name, a mask or gene names.
        Normalisation and priors use all genes. Antibodies and guides are tested only if this asks for them.
    pairs
        Test only these: a list of (group, gene), or a table of those two columns.
    fdr_over
        Adjust the p-values within each ``"group"``, or over ``"all"`` that are tested.
    group_names
        The names of the columns of a matrix in `obsm`. None takes a table's own, and else numbers them.
    gene_symbols
        A `var` column of names, such as ``"feature_name"``, by which `mask_var` may name genes, and by which
        our tables, plots and gene sets will.
    layer
        Where the counts are. None is the fit's layer, else ``layers["counts"]``, else `X`, which ``"X"`` names.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``, for :func:`zinbwave.get.de_table` and for scanpy's
    ``rank_genes_groups`` functions; past some hundreds of tests, those need :func:`zinbwave.get.for_scanpy`.
    Prints up to four lines on the decisions that the arguments left open, unless ``sc.settings.verbosity`` is 0.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> "CD79A" in zw.get.de_table(adata).head(10)["names"].to_list()
    True
    """
    layer = counts_layer(adata, layer, fit_key)
    check_output(adata, key_added, copy, DE_TESTS)
    check_whole("min_cells", min_cells, 0)
    check_number("lfc_threshold", lfc_threshold, lambda size: size >= 0, "a log2 fold change, 0 or more")
    check_choice("fdr_over", fdr_over, ("group", "all"))
    report = read_table_options(adata, mask_var, pairs, gene_symbols)._replace(
        shrink_lfc=bool(shrink_lfc),
        lfc_threshold=float(lfc_threshold),
        filtering_level=filtering_level(independent_filtering),
        fdr_over_all=fdr_over == "all",
    )
    annotations, membership = (
        read_annotations(adata, covariates, fit_key),
        read_membership(adata, groupby, group_names),
    )
    arguments = DesignArguments(
        groupby,
        design,
        covariates,
        sample_key or None,
        split_by,
        groups,
        reference,
        contrast,
        min_cells,
        conserved_in,
    )
    arguments = arguments.with_random_intercept(sample_key).settled(annotations).of_pairs(report.pairs)
    replicates = None
    if (
        sample_key is None
        and arguments.sample_key is None
        and membership is None
        and (calibrate is None or calibrate)
    ):
        replicates = choose_replicates(annotations, arguments)
        arguments = replace(arguments, sample_key=replicates.sample_key)
    test_method = choose_method(method, test, weights, calibrate, arguments.sample_key is not None)
    clustering = choose_clustering(annotations, arguments, test_method, clustered)
    arguments = replace(arguments, cluster_column=clustering.column)
    plan = Plan.checked(annotations, arguments, test_method, membership)
    plan.check_size(report)
    if test_method.guarded and independent_filtering is None:
        report = report._replace(filtering_level=filtering_level(True), least_total=LEAST_TOTAL)
    if arguments.sample_key is not None and test_method.name != "zinb":
        weights = None

    with computing(device):
        dataset = read_dataset(adata, layer, fit_key, weights, size_factors, report.tested)
        dataset, depths = use_whole_cell_depths(adata, dataset, fit_key)
        if test_method.calibrate:
            plan.warn_of_informed_weights(dataset.layer)
        analyses = plan.analyses(dataset, report.pairs)
        del dataset  # and with it a copy of the counts
        if sample_key is None and design == arguments.design and membership is None:
            announce_unit(plan, replicates)
        announce_dropped_samples(plan)
        announce_cross_fitting(clustering)
        tables = run_analyses(analyses, plan.reported(analyses), test_method, report, plan.against_each)
    if arguments.clustered:
        warn_of_unconfirmed(tables, gene_names(adata, gene_symbols))
    has_chosen_weights = (test_method.calibrate or arguments.sample_key is not None) and from_fit(weights)
    announce_model(
        [table.weights_share for table in tables] if has_chosen_weights else None,
        depths and depths.description,
    )

    options: dict[str, Any] = {
        "weights": weights,
        "gene_symbols": gene_symbols,
        "layer": layer,
        "fit_key": fit_key,
    }
    options["group_names"] = None if membership is None else np.array(membership.names, object)
    params = (
        de_store.params_of(plan, analyses, test_method, report, depths.column if depths else size_factors)
        | options
    )
    sizes = plan.tabulate_sizes([(table.split, table.group) for table in tables])
    adata = writable(adata, copy)
    de_store.write_tests(adata, key_added, tables, params, plan.cell_labels, sizes)
    return adata if copy else None
