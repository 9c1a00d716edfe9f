"""Which features are genes, what they are called, and arguments that choose some."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._design.columns import aligned, label_text
from ..._matrix.selection import Selection
from ..._models.size_factors import most_variable
from ..._runtime.arguments import listing
from .annotations import read_column

N_LATENT_GENES = 1000
#: The columns of `var` in which Cell Ranger, CellBender and scvi-tools mark modalities.
FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
#: Cell Ranger's word for a gene, and those of other multimodal files.
GENE_TYPES = ("gene expression", "gex", "rna")


def is_gene(adata: AnnData) -> np.ndarray:
    """False for antibodies, guides and peaks beside the genes. An object of those alone is taken as it is."""
    return _read_feature_types(adata)[1]


def find_feature_type_column(adata: AnnData) -> str | None:
    return _read_feature_types(adata)[0]


def _read_feature_types(adata: AnnData) -> tuple[str | None, np.ndarray]:
    """The first column that marks some features as genes, and the mask. CELLxGENE's biotypes mark none."""
    for name in FEATURE_TYPE_COLUMNS:
        if name in adata.var:
            codes, types = pd.factorize(read_column(adata.var, name, "adata", "var"))
            if any(marks := [str(each).lower() in GENE_TYPES for each in types]):
                return name, np.array([*marks, True])[codes]
    return None, np.ones(adata.n_vars, bool)


def check_unique_genes(adata: AnnData, argument: str = "adata") -> None:
    if not (names := adata.var_names).is_unique:
        raise ValueError(
            f"Genes are matched by name, but some repeat in `{argument}`: {listing(names[names.duplicated()], 3)}. "
            f"Run `{argument}.var_names_make_unique()` first."
        )


def gene_names(adata: AnnData, gene_symbols: str | None) -> pd.Index:
    """Each gene's symbol, which may repeat; where it has none, its entry in `var_names`."""
    if gene_symbols is None:
        return adata.var_names
    symbols = read_column(adata.var, gene_symbols, "gene_symbols", "var")
    pairs = zip(symbols, adata.var_names, strict=True)
    return pd.Index(
        [name if pd.isna(symbol) or symbol == "" else label_text(symbol) for symbol, name in pairs]
    )


def inherited_symbols(adata: AnnData, gene_symbols: str | None, params: Mapping[str, Any]) -> str | None:
    """None is the column that a result was made with, while the object has it."""
    stored = params.get("gene_symbols")
    return stored if gene_symbols is None and stored in adata.var.columns else gene_symbols


def symbols_of(adata: AnnData, names: Iterable[str], gene_symbols: str | None) -> list[str]:
    """Names that are not in `var_names` stay."""
    symbols = dict(zip(adata.var_names, gene_names(adata, gene_symbols), strict=True))
    return [symbols.get(name, name) for name in names]


def gene_mask(adata: AnnData, genes: Any, argument: str, gene_symbols: str | None = None) -> np.ndarray:
    """From the name of a boolean `var` column, a boolean array, or a list of names or symbols."""
    given = read_column(adata.var, genes, argument, "var") if isinstance(genes, str) else genes
    values = np.asarray(aligned(given, adata.var_names))
    kind = pd.api.types.infer_dtype(values.ravel(), skipna=False)
    if kind == "boolean" and values.shape == (adata.n_vars,):
        mask = values.astype(bool)
    elif kind == "string" and not isinstance(genes, str):
        symbols = gene_names(adata, gene_symbols)
        if len(unknown := pd.Index(values).difference(adata.var_names).difference(symbols)):
            cure = "If they are in a column of `var`, name it in `gene_symbols`."
            raise KeyError(
                f"`{argument}` names genes that are not in `var_names`: {listing(unknown)}. "
                + (cure if gene_symbols is None else f"Nor are they in `var[{gene_symbols!r}]`.")
            )
        mask = adata.var_names.isin(values) | symbols.isin(values)
    else:
        raise ValueError(
            f"`{argument}` must be gene names, or true or false for each of the {adata.n_vars:,} genes."
        )
    if not mask.any():
        raise ValueError(f"`{argument}` selects no gene.")
    return mask


def latent_mask(adata: AnnData, everything: Selection, genes: Any, gene_symbols: str | None) -> np.ndarray:
    if genes is None:
        return np.ones(adata.n_vars, bool)
    if not isinstance(genes, str) or genes != "auto":
        return gene_mask(adata, genes, "latent_genes", gene_symbols)
    if "highly_variable" in adata.var:
        return gene_mask(adata, "highly_variable", "latent_genes")
    return np.isin(
        np.arange(adata.n_vars), everything.genes[most_variable(everything.counts, N_LATENT_GENES)]
    )
