"""Disable each correction of the score test in turn, on data that need it.

    python benchmarks/corrections.py DATA_DIRECTORY

Prints the true positive rate and the false discovery proportion at 5% FDR, as means over seeds.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import power
import scanpy as sc
from anndata import AnnData, read_h5ad

import zinbwave as zw
from zinbwave._de.score_test import combine, score_test, tails


def simulate_reads(scenario: str) -> list[AnnData]:
    return [power.simulate(scenario, True, seed) for seed in power.SEEDS]


def thin_cell_types(directory: Path) -> Iterator[AnnData]:
    """One side has a fifth of the depth, and 4% of the genes are halved in it."""
    counts = read_h5ad(directory / "kang_controls.h5ad").X
    for rng in map(np.random.default_rng, power.SEEDS):
        is_de = rng.random(counts.shape[1]) < 0.04
        adata = power.thin_one_side(counts, np.where(is_de, 0.1, 0.2), rng)
        adata.var["is_de"] = is_de
        yield adata


def measure_rates(data_sets: list[AnnData]) -> str:
    rates = []
    for adata in data_sets:
        zw.tl.rank_genes_weighted(adata, "group", groups=min(adata.obs["group"]))
        is_found = zw.get.de_table(adata).set_index("names")["pvals_adj"][adata.var_names] < 0.05
        is_de = adata.var["is_de"].astype(bool)
        rates.append([is_found[is_de].mean(), (is_found & ~is_de).sum() / max(is_found.sum(), 1)])
    return "{:.3f} / {:.3f}".format(*np.mean(rates, 0))


def main(directory: Path) -> None:
    islam, thinned = [read_h5ad(directory / "islam_sim.h5ad")], list(thin_cell_types(directory))
    balanced, all_up, small_group = map(simulate_reads, list(power.SCENARIOS)[:3])
    corrections = [
        (all_up, score_test, "composition_bias", lambda changes, _: np.zeros(changes.shape[1])),
        (thinned, combine, "estimate_side_depths", lambda *_: 0.0),
        (small_group, score_test, "estimate_variance_inflation", lambda *_: 1),
        (balanced, score_test, "compute_pvalue_weights", lambda variances, *_: np.ones(len(variances))),
        (islam, tails, "TIE_TOLERANCE", np.inf),
    ]
    for data_sets, module, name, replacement in corrections:
        with patch.object(module, name, replacement):
            disabled = measure_rates(data_sets)
        print(f"{name}: {measure_rates(data_sets)}; disabled {disabled}", flush=True)


if __name__ == "__main__":
    sc.settings.verbosity = "error"
    main(Path(sys.argv[1]))
