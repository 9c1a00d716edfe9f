from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.call import check_output, computing
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.projection import projected_model, projected_points
from .._anndata.store import fit as fit_store
from .._anndata.store.fit import IndexedFit
from .._anndata.store.kinds import WAVE_FIT
from .._design.columns import as_list
from .._design.formulas import trusted_formula
from .._matrix.counts import Counts
from .._models.wave.fit import WaveFit
from .._models.wave.model import WaveModel
from .._models.wave.project import compute_loglik, with_cells_fitted, with_genes_fitted
from .._runtime.arguments import listing
from .._runtime.messages import log, warn
from ._fit_zinbwave import store_fits

#: Below this share of a model's genes, names probably differ in kind; below the next, the user is told.
LEAST_SHARED, ENOUGH_SHARED = 0.1, 0.9


def project(
    adata: AnnData,
    reference: AnnData,
    *,
    design: str | Sequence[str] | None = None,
    offset: Any = None,
    zero_offset: Any = None,
    store_weights: bool = True,
    layer: str | None = None,
    fit_key: str = WAVE_FIT.key,
    key_added: str | None = None,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Place new cells in the embedding of a stored ZINB-WaVE fit, and give them weights.

    Each cell's own parameters are fitted with the genes' held, so a cell's position does not
    depend on the other new cells. Genes are matched by name. Those that the reference's fit
    lacks play no part in placing the cells, and are fitted afterwards.

    Parameters
    ----------
    adata
        The new cells, with raw counts in `layer`, and the `obs` columns of the fit's designs.
    reference
        An object fitted by :func:`fit_zinbwave`. It is not changed, and its counts are not read.
    design
        Those of the reference's formulas that hold :ref:`more Python than a stored one may <stored-formulas>`,
        typed again so that they are run.
    offset, zero_offset
        The new cells' offsets, if the fit had any. None takes the `obs` column that the fit used.
    store_weights
        Whether to write the layer of weights, which tests do not need. Past 400 MB it is a lazy Dask array.
    fit_key
        The `key_added` of the reference's fit.
    key_added
        As in :func:`fit_zinbwave`. None is `fit_key`.

    Returns
    -------
    None, or the copy. Writes all that :func:`fit_zinbwave` does, so tests and plots work alike.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> reference, new = adata[:600].copy(), adata[600:].copy()
    >>> zw.tl.fit_zinbwave(reference, n_comps=2)
    >>> zw.tl.project(new, reference)
    >>> new.obsm["X_zinbwave"].shape
    (100, 2)
    """
    layer = choose_layer(adata, layer)
    key = fit_key if key_added is None else key_added
    check_output(adata, key, copy, WAVE_FIT)
    offsets = {"offset": offset, "zero_offset": zero_offset}
    record = _read_reference(reference, fit_key, offsets)
    stored = {"weights": (fit_store.read_parameters(reference, fit_key), record)}
    if "latent" in record:
        stored = {"latent": (fit_store.read_latent_model(reference, fit_key), record["latent"])} | stored
    for _, part in stored.values():
        for name in part.keys() & {"design", "zero_design", "gene_design"}:
            trusted_formula(part[name], fit_key, as_list(design))

    with computing(device):
        counts = read_counts(adata, layer)
        models = {
            name: projected_model(adata, reference, model, part, offsets, counts.gene_totals > 0)
            for name, (model, part) in stored.items()
        }
        _check_overlap(adata, counts, models, {name: part["n_genes"] for name, (_, part) in stored.items()})
        fits: dict[str, IndexedFit] = {}
        for name, (like, part) in stored.items():
            factors = None
            if name == "weights" and like.n_comps:
                factors = fits["latent"].embedding(adata.n_obs)
            fits[name] = _placed(counts, models[name], like, part, factors, all_genes=name == "weights")
            if "embedding" in part:
                fits[name] = projected_points(adata, reference, fit_key, counts, fits[name])
        return store_fits(adata, key, counts, fits, layer, store_weights, copy)


def _read_reference(reference: AnnData, fit_key: str, offsets: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(reference, AnnData):
        raise TypeError(f"`reference` must be a fitted AnnData, got {type(reference).__name__}.")
    record = WAVE_FIT.read(reference, fit_key)
    if record.get("projected"):
        raise ValueError("`reference` was itself projected. Pass the object that was fitted.")
    if offsets["zero_offset"] is not None and not record["zero_inflation"]:
        raise ValueError("The reference was fitted without zero inflation, so leave `zero_offset` out.")
    return record


def _check_overlap(
    adata: AnnData, counts: Counts, models: Mapping[str, WaveModel], sizes: Mapping[str, int]
) -> None:
    for name, model in models.items():
        shared = np.count_nonzero(model.fitted_genes)
        found = f"`adata` has {shared:,} of the {sizes[name]:,} genes of the reference's {name} model."
        if shared <= max(LEAST_SHARED * sizes[name], model.n_comps):
            raise ValueError(
                f"{found} Genes are matched by `var_names`; do both use the same kind? "
                f"These begin {listing(adata.var_names[:3])}."
            )
        if name == "latent" and shared < ENOUGH_SHARED * sizes[name]:
            warn(f"{found} The cells are placed by those alone, and so less exactly.")
        log(found)
    if (empty := counts.multiply(models["weights"].fitted_genes.astype(float)) == 0).any():
        raise ValueError(
            f"{empty.sum():,} cells have no counts in the reference's genes: {listing(adata.obs_names[empty])}. "
            "Remove them first."
        )


def _placed(
    counts: Counts,
    model: WaveModel,
    like: WaveModel,
    record: Mapping[str, Any],
    factors: np.ndarray | None,
    all_genes: bool,
) -> IndexedFit:
    """Fit the cells that have counts in the model's genes; `factors`, if given, are held."""
    cells = counts.multiply(model.fitted_genes.astype(float)) > 0
    counts, model = counts.subset(cells), model.subset(cells, slice(None))
    if factors is not None:
        model = replace(model, factors=factors[cells]).factors_as_covariates()
        like = like.factors_as_covariates()
    ridges = fit_store.stored_ridges(model, record)
    model, converged = with_cells_fitted(counts, model, like, ridges)
    if all_genes:
        genewise = record["dispersion"] == "gene"
        model, genes_converged = with_genes_fitted(counts, model, ~model.fitted_genes, ridges, genewise)
        converged &= genes_converged
    if factors is not None:
        model = model.covariates_as_factors(factors.shape[1])

    genes = model.fitted_genes
    fitted, ridges = model.subset(slice(None), genes), fit_store.stored_ridges(model, record)
    penalty = fitted.penalty(ridges)
    trace = np.array([compute_loglik(counts.subset(genes=genes), fitted) - penalty])
    return IndexedFit(
        WaveFit(fitted, record["epsilon"], trace, penalty, converged),
        np.flatnonzero(cells),
        np.flatnonzero(genes),
        fit_store.description_of(record) | {"projected": True},
    )
