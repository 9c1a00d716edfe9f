"""Whether labels were made from the counts that they are to be tested on, and so need cross-fitting."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._de.engines import Method
from .._numerics.strata import indicators
from .annotations import Annotations
from .arguments import DesignArguments
from .column_names import is_clustering_name, is_guide_name, is_identity_name, is_sample_name
from .columns import is_continuous, is_hashable
from .crosstab import Crosstab, encode_column
from .groups import encode_compared_groups

#: Agreement beyond chance, from 0 to 1, above which labels count as derived. See docs/methods/defaults.md.
MIN_NESTING, MIN_GRAPH_KAPPA, MIN_CENTROID_KAPPA = 0.85, 0.75, 0.9
#: The cells that are reassigned. Kappa then has a standard error of about 0.01.
MAX_SAMPLED_CELLS = 2000
#: Clusters are often made from the leading components of an embedding alone.
DIMENSION_COUNTS = (2, 5, 10, 15, 20, 30, 50, 100)


class ClusteringChoice(NamedTuple):
    """The tested column to cross-fit, if any; and the reason, if the caller left that open."""

    column: str | None = None
    reason: str | None = None


def choose_clustering(
    annotations: Annotations, arguments: DesignArguments, method: Method, clustered: object
) -> ClusteringChoice:
    if clustered is not None and not isinstance(clustered, bool | np.bool_):
        raise ValueError(f"`clustered` must be True, False or None; got {clustered!r}.")
    obs, is_calibrated = annotations.obs, method.calibrate or method.guarded
    tested = [
        name
        for name in arguments.list_tested_columns()
        if name in obs and (arguments.groupby is not None or not is_continuous(obs[name]))
    ]
    if clustered and not (tested and is_calibrated):
        remedy = "Leave out `calibrate=False`" if tested else "Test such a column"
        raise ValueError(
            f"`clustered=True` requires a calibrated test of a categorical column of `obs`. {remedy}, or leave out "
            "`clustered`."
        )
    if not (tested and is_calibrated and (clustered is None or clustered)):
        return ClusteringChoice()
    if clustered and len(tested) == 1:
        return ClusteringChoice(tested[0])
    for name in tested:
        if (reason := _find_derivation(annotations, arguments, name)) is not None:
            return ClusteringChoice(name, None if clustered else f"`obs[{name!r}]` {reason}")
    if clustered:
        raise ValueError(
            f"`clustered=True` applies to one column, and `contrast` may involve {', '.join(map(repr, tested))}. "
            "Name the coefficients of the clusters alone."
        )
    return ClusteringChoice(None, f"no stored clustering, graph or embedding reproduces `obs[{tested[0]!r}]`")


def _find_derivation(annotations: Annotations, arguments: DesignArguments, name: str) -> str | None:
    """The evidence that a column was made from the counts."""
    obs, labels = annotations.obs, annotations.labels(name, "groupby")
    codes = labels.codes.astype(np.int64)
    if name in annotations.clusterings:
        return "holds clusters"
    samples = [other for other in obs if is_sample_name(other) and is_hashable(obs[other])]
    if len(labels.categories) < 2 or any(
        _describes_samples(codes, encode_column(obs[key])) for key in samples
    ):
        return None
    reason = _find_evidence(annotations, name, codes)
    compared, _, reference = encode_compared_groups(name, labels, arguments.groups, arguments.reference)
    if reason is None or reference is None or (compared >= 0).sum() == (codes >= 0).sum():
        return reason
    # In a column that joins clusters and a condition, two groups may differ by the condition alone.
    for other, values in obs.items():
        if other == name or is_continuous(values) or is_identity_name(other) or not is_hashable(values):
            continue
        table = Crosstab.from_codes(other_codes := encode_column(values), compared)
        is_alias = table.is_exclusive.all() and table.level_count == table.group_count > 1
        is_shared = np.isin(other_codes[compared < 0], table.levels).any()
        if is_alias and is_shared and _find_evidence(annotations, str(other), other_codes) is None:
            return None
    return reason


def _describes_samples(codes: np.ndarray, samples: np.ndarray) -> bool:
    """Whether the labels are constant within samples of several cells, and so are part of the study's design."""
    table = Crosstab.from_codes(samples, codes)
    return bool(table.is_exclusive.all() and table.group_count > 1 and table.counts.mean() >= 2)


def _find_evidence(annotations: Annotations, name: str, codes: np.ndarray) -> str | None:
    obs, is_guide = annotations.obs, is_guide_name(name)
    if name in annotations.clusterings or is_clustering_name(name):
        return "holds clusters"
    for other, values in obs.items():
        is_clustering = (other in annotations.clusterings or is_clustering_name(other)) and is_hashable(
            values
        )
        # Guides without an effect all lie within the cluster of unperturbed cells, and so seem to split it.
        if is_clustering and compute_nesting(encode_column(values), codes, not is_guide) >= MIN_NESTING:
            return f"merges, splits or renames the clusters of `obs[{other!r}]`"
    if is_guide:  # its one target gene may separate a guide's cells, and no other gene would confirm that
        return None
    cells = np.flatnonzero(codes >= 0)
    if len(cells) > MAX_SAMPLED_CELLS:
        cells = np.sort(np.random.default_rng(0).choice(cells, MAX_SAMPLED_CELLS, replace=False))
    for key, load_graph in annotations.graphs.items():
        if compute_graph_kappa(load_graph(), codes, cells) >= MIN_GRAPH_KAPPA:
            return f"is reproduced by `obsp[{key!r}]`"
    for key, load_embedding in annotations.embeddings.items():
        if compute_centroid_kappa(load_embedding(), codes, cells) >= MIN_CENTROID_KAPPA:
            return f"is reproduced by `obsm[{key!r}]`"
    return None


def compute_nesting(clusters: np.ndarray, codes: np.ndarray, allow_splits: bool = True) -> float:
    """The mean of Loevinger's H over pairs of a cluster and a label. H is 1 if either lies within the other."""
    table = Crosstab.from_codes(clusters, codes)
    if table.group_count < 2 or 2 * table.level_count > (cell_count := table.counts.sum()):
        return 0.0
    cluster_fractions = table.level_totals / cell_count
    if table.level_count == 1:  # sub-clusters of one cluster, and no label elsewhere
        return float(
            allow_splits
            and cell_count == np.count_nonzero(clusters == table.levels[0]) < (clusters >= 0).sum()
        )
    label_fractions = table.group_totals / cell_count
    expected = cluster_fractions * label_fractions
    maximum = np.minimum(cluster_fractions, label_fractions) if allow_splits else cluster_fractions
    return table.average_by_group((table.counts / cell_count - expected) / (maximum - expected))


def compute_graph_kappa(graph: sparse.csr_array, codes: np.ndarray, cells: np.ndarray) -> float:
    """Agreement of some cells' labels with those that would gain the most modularity."""
    members = _build_indicators(codes)
    degrees = graph @ (codes >= 0).astype(graph.dtype)
    if not (volumes := degrees @ members).any():
        return 0.0
    gains = (graph[cells] @ members).toarray() - np.outer(degrees[cells], volumes / volumes.sum())
    gains[np.arange(len(cells)), codes[cells]] += degrees[cells] ** 2 / volumes.sum()
    return _compute_kappa(codes[cells], gains.argmax(1))


def compute_centroid_kappa(embedding: np.ndarray, codes: np.ndarray, cells: np.ndarray) -> float:
    """The best agreement of some cells' labels with their nearest centroids, over numbers of leading dimensions."""
    members = _build_indicators(codes)
    sizes = members.sum(0)
    # With more dimensions than cells in a group, any labels are nearest to their own centroids.
    median_size = int(np.quantile(sizes[sizes > 0], 0.5, method="lower"))
    max_dimensions = min(embedding.shape[1], median_size, DIMENSION_COUNTS[-1])
    centroids = (members.T @ embedding)[:, :max_dimensions] / sizes.clip(1)[:, None]
    points, start, kappas = embedding[cells], 0, [0.0]
    scores = np.tile(np.where(sizes > 0, 0, -np.inf), (len(cells), 1))
    for stop in sorted({min(count, max_dimensions) for count in DIMENSION_COUNTS}):
        block = centroids[:, start:stop]
        scores += points[:, start:stop] @ block.T - np.vecdot(block, block) / 2
        kappas.append(_compute_kappa(codes[cells], scores.argmax(1)))
        start = stop
    return max(kappas)


def _build_indicators(codes: np.ndarray) -> sparse.csr_array:
    """(cells x labels), with empty rows for unlabelled cells."""
    return indicators(codes + 1)[:, 1:].astype(np.float32)


def _compute_kappa(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Cohen's kappa."""
    width = max(labels.max(), predictions.max()) + 1
    chance = (
        np.bincount(labels, minlength=width) @ np.bincount(predictions, minlength=width) / len(labels) ** 2
    )
    return float(((labels == predictions).mean() - chance) / (1 - chance)) if chance < 1 else 0.0
