"""Gene set enrichment along a ranking, by GSEApy's port of fgsea (Korotkevich et al. 2021)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..._matrix.walk import chunks
from ..._runtime.threads import granted_cores
from .competitive import Enrichment

#: GSEApy returns each set's whole running sum as a list, so all sets at once could fill the memory.
SETS_AT_ONCE = 250


def library() -> Any:
    try:
        import gseapy
    except ImportError as error:
        raise ImportError(
            '`method="preranked"` needs GSEApy. Install it with `pip install gseapy`.'
        ) from error
    return gseapy


def enrich(
    scores: np.ndarray, members: sparse.csc_array, n_permutations: int, seed: int
) -> Iterator[Enrichment]:
    """`scores` fall from first to last, and `members` is (genes x sets)."""
    # GSEApy changes the case of names, warns of ties and fails on zeros, so it sees positions and a faint slope.
    slope = np.linspace(2e-6, 1e-6, len(scores)) * max(np.abs(scores).max(), 1)
    ranking = pd.Series(scores + slope, [f"G{position}" for position in range(len(scores))], name="score")
    sets = np.split(members.indices, members.indptr[1:-1])
    names = [f"S{index:09}" for index in range(len(sets))]
    for batch in chunks(len(names), limit=SETS_AT_ONCE):
        found = library().prerank(
            ranking,
            {names[index]: [f"G{position}" for position in sets[index]] for index in np.r_[batch]},
            min_size=1,
            max_size=len(scores),
            permutation_num=n_permutations,
            method="multilevel",
            threads=granted_cores(),
            seed=seed,
            no_plot=True,
        )
        for row in map(found.results.get, names[batch]):
            edge = [int(gene[1:]) for gene in row["lead_genes"].split(";") if gene]
            yield Enrichment(row["es"], row["nes"], row["pval"], np.array(edge, int))
