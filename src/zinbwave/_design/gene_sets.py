"""Gene sets, from a mapping, a network table or a GMT file, and their members among the tested genes."""

import re
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._runtime.arguments import listing
from .._runtime.messages import log
from .columns import label_text


def read_gene_sets(gene_sets: Any) -> dict[str, set[str]]:
    if isinstance(gene_sets, str | PathLike):
        return _read_gmt(Path(gene_sets).expanduser())
    if isinstance(gene_sets, pd.DataFrame):
        gene_sets = _split_network(gene_sets)
    if not isinstance(gene_sets, Mapping):
        raise TypeError(
            "`gene_sets` must be the path of a GMT file, a network table, or a mapping from each set's name to its genes; "
            f"got {type(gene_sets).__name__}."
        )
    for name, genes in gene_sets.items():
        if isinstance(genes, str) or not isinstance(genes, Iterable):
            raise TypeError(
                f"`gene_sets[{name!r}]` must be a list of gene names; got {type(genes).__name__}."
            )
    return {
        str(name): {label_text(gene) for gene in genes if not pd.isna(gene)}
        for name, genes in gene_sets.items()
    }


def _split_network(network: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each source's targets. Those of negative weight form a second set, as they would cancel the others."""
    if not {"source", "target"} <= set(network.columns):
        raise ValueError(
            "A table in `gene_sets` needs the columns 'source' (the set) and 'target' (the gene), as in decoupler; "
            f"it has {listing(network.columns)}."
        )
    weights = network.get("weight", pd.Series(1, network.index))
    if not pd.api.types.is_numeric_dtype(weights) or weights.isna().any():
        raise ValueError(
            "Column 'weight' of `gene_sets` must hold a number in every row. Correct it, or drop it."
        )
    return {
        label_text(source) + suffix: targets
        for suffix, rows in (("", weights > 0), (" (negative)", weights < 0))
        for source, targets in network[rows.to_numpy(bool)].groupby("source")["target"]
    }


def _read_gmt(path: Path) -> dict[str, set[str]]:
    if not path.is_file():
        raise FileNotFoundError(
            f"`gene_sets`: there is no file {str(path)!r}. Download gene sets as a GMT file."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from error
    sets: dict[str, set[str]] = {}
    for number, line in enumerate(lines, 1):
        # Spreadsheets pad short rows with tabs, and quote names that hold a comma.
        name, *fields = (field.strip().strip('"') for field in line.split("\t"))
        if not name and not any(fields):
            continue
        if not name or not fields:
            raise ValueError(
                f"Line {number} of {path} is not a set's name, a description and genes, separated by tabs: {line[:60]!r}."
            )
        if found := re.search("[\x00-\x08\x0e-\x1f]", line):
            raise ValueError(f"Line {number} of {path} holds the control character {found[0]!r}. Remove it.")
        if not (genes := set(fields[1:]) - {""}):  # a spreadsheet's title or header
            continue
        if sets.setdefault(name, genes) != genes:
            raise ValueError(
                f"Line {number} of {path} gives other genes to the earlier set {name!r}. Rename one."
            )
    if not sets:
        raise ValueError(f"{path} is empty. Download or export the gene sets again.")
    return sets


class Membership:
    """A (genes x sets) matrix, for rankings that are indexed by gene and have a column "symbol"."""

    def __init__(
        self, sets: Mapping[str, set[str]], rankings: Collection[pd.DataFrame], min_size: int, max_size: int
    ) -> None:
        symbols = pd.concat([each["symbol"] for each in rankings])
        symbols = symbols[~symbols.index.duplicated()].sort_index()
        self.genes, self._sizes, names = symbols.index, (min_size, max_size), sorted(sets)
        spelt = pd.DataFrame(
            {"gene": [*symbols.index, *symbols], "row": [*range(len(symbols))] * 2}, dtype=object
        )
        listed = pd.DataFrame(
            [(gene, index) for index, name in enumerate(names) for gene in sets[name]],
            columns=["gene", "set"],
            dtype=object,
        )
        pairs = listed.merge(spelt)[["row", "set"]].astype(int).drop_duplicates()
        matrix = sparse.csr_array(
            (np.ones(len(pairs)), tuple(pairs.to_numpy().T)), (len(symbols), len(names))
        )
        used = np.zeros(len(names), bool)
        for ranking in rankings:
            sizes = matrix[self.genes.get_indexer(ranking.index)].sum(0)
            if not (is_valid := self._has_valid_size(sizes, len(ranking))).any():
                raise ValueError(
                    f"None of the {len(sets):,} gene sets has from {min_size} to {min(max_size, len(ranking) - 1)} of the "
                    f"{len(ranking):,} tested genes; the most is {sizes.max(initial=0):.0f}. Change `min_size` or `max_size`, or "
                    f"check that the sets' names for genes ({listing(sorted(next(iter(sets.values()), []))[:3])}) are of "
                    f"the same kind and case as `var_names` or `gene_symbols` ({listing(ranking['symbol'].head(3))})."
                )
            used |= is_valid
        log(
            f"testing the {used.sum():,} of {len(sets):,} gene sets that have from {min_size} to {max_size} tested genes"
        )
        self.names, self.matrix = np.array(names, object)[used], matrix[:, used]

    def mask_genes(self, rankings: Iterable[pd.DataFrame]) -> np.ndarray:
        """A mask of those in any of some rankings."""
        mask = np.zeros(len(self.genes), bool)
        for ranking in rankings:
            mask[self.genes.get_indexer(ranking.index)] = True
        return mask

    def select_members(self, ranking: pd.DataFrame) -> tuple[np.ndarray, sparse.csc_array]:
        """A mask of the sets of a size to test, and their members in the ranking's order."""
        members = self.matrix[self.genes.get_indexer(ranking.index)].tocsc()
        is_valid = self._has_valid_size(members.sum(0), len(ranking))
        return is_valid, members[:, is_valid]

    def _has_valid_size(self, sizes: np.ndarray, n_genes: int) -> np.ndarray:
        return (sizes >= self._sizes[0]) & (sizes <= min(self._sizes[1], n_genes - 1))
