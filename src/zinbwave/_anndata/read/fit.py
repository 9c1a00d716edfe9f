"""A stored ZINB-WaVE model, with or without its factors, for some genes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from ..._matrix.counts import Counts
from ..._models.wave.model import WaveModel
from ..._models.wave.project import with_genes_fitted
from ..._runtime.arguments import listing
from ..._runtime.messages import log, warn
from ..store import fit as fit_store
from ..store.kinds import WAVE_FIT
from .annotations import layer_names
from .counts import choose_layer, read_counts
from .genes import is_gene


def read_fit(
    adata: AnnData, layer: str | None, fit_key: str, also: np.ndarray | bool = False
) -> tuple[Counts, WaveModel]:
    """The counts and the weights model. Other features than genes are fitted now, if in the mask `also`."""
    seen = is_gene(adata) | fit_store.fitted_features(adata, fit_key)
    counts = read_counts(adata, layer, seen | also)
    return counts, read_extended_model(adata, fit_key, counts, also & ~seen)


def read_extended_model(adata: AnnData, fit_key: str, counts: Counts, features: np.ndarray) -> WaveModel:
    """The weights model, checked against `counts`, and fitted now to a mask of `features` that it has not seen."""
    model = fit_store.read_model(adata, fit_key, counts.mask_genes(~features))
    return _extended(counts, model, features, WAVE_FIT.read(adata, fit_key))


def read_fitted(
    adata: AnnData, genes: np.ndarray, latent: bool, layer: str | None, fit_key: str
) -> tuple[Counts, WaveModel]:
    """The counts and the model of all cells and a mask of genes."""
    record = WAVE_FIT.read(adata, fit_key)
    if latent and "latent" not in record:
        raise ValueError(
            f"`latent=True` needs latent factors, and `uns[{fit_key!r}]` has none. Refit with `n_comps` above 0."
        )
    counts, model = read_fit(adata, layer, fit_key, genes)
    if not latent:
        model = model.with_first_factors(0)
    elif not model.n_comps:
        model = fit_store.read_latent_model(adata, fit_key)
        model = _extended(counts, model, genes & ~model.fitted_genes, record["latent"])
        if (left_out := ~model.fitted_cells).any():
            warn(
                f"{left_out.sum():,} cells have no counts in the latent genes, so their values are NaN: "
                f"{listing(adata.obs_names[left_out])}."
            )
    return counts.subset(genes=genes), model.subset(slice(None), genes)


def _extended(
    counts: Counts, model: WaveModel, features: np.ndarray, summary: Mapping[str, Any]
) -> WaveModel:
    if not features.any() or not (missing := features & (counts.gene_totals > 0)).any():
        return model
    log(f"fitting {missing.sum():,} features outside the model, with the cells held")
    # What is not a gene has no row in the genes' design, and gets the average one.
    known = model.links[0].gene_design
    design = np.where(np.isnan(known) & missing[:, None], np.nanmean(known, axis=0), known)
    model = replace(model, links=tuple(replace(link, gene_design=design) for link in model.links))
    ridges = fit_store.stored_ridges(model, summary)
    model, converged = with_genes_fitted(counts, model, missing, ridges, summary["dispersion"] == "gene")
    if not converged:
        warn("The fits of some features outside the model did not converge.")
    return model


def counts_layer(adata: AnnData, layer: str | None, fit_key: str) -> str | None:
    """As `choose_layer`, but a test reads by default the layer that was named for the fit."""
    chosen = choose_layer(adata, layer)
    if layer is None and WAVE_FIT.is_at(adata, fit_key):
        fitted = WAVE_FIT.read(adata, fit_key)["params"].get("layer")
        if fitted == "X" or fitted in layer_names(adata):
            return str(fitted)
    return chosen
