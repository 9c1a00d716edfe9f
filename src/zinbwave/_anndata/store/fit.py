"""A ZINB-WaVE fit in an AnnData.

Parameters live in `obsm` and `varm`, so they follow slicing and reordering. Each row carries
its fit's id and notes on its counts, by which rows of another fit, or changed counts, are noticed.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._matrix.counts import Counts
from ..._models.wave.axes import Axes
from ..._models.wave.derivatives import LINKS
from ..._models.wave.fit import WaveFit
from ..._models.wave.levels import Levels
from ..._models.wave.model import Link, Ridges, WaveModel
from ..lazy import loaded
from .fingerprint import fingerprinted, has_changed
from .kinds import WAVE_FIT, belongs

_DESCRIBING = (
    "design",
    "columns",
    "factor",
    "levels",
    "offset",
    "dispersion",
    "zero_inflation",
    "zero_factors",
    "embedding",
)
_REFIT = "Refit with `zw.tl.fit_zinbwave`."
_CELL_PARTS = {"cell_design": "X", "gamma": "gamma", "offset": "offset"}
_GENE_PARTS = {"gene_design": "V", "beta": "beta", "alpha": "alpha"}


class IndexedFit(NamedTuple):
    """A fit, with the positions of its cells and genes in the AnnData."""

    fit: WaveFit
    cells: np.ndarray
    genes: np.ndarray
    description: Mapping[str, Any]  # the formulas and options, as they are stored
    axes: Axes | None = None  # of the default embedding; without them it is W
    points: np.ndarray | None = None  # the cells' positions on them

    def in_adata_order(self, n_cells: int, n_genes: int) -> WaveModel:
        """The model in the AnnData's order, with NaN for what was not fitted."""
        return _model(*self.frames(n_cells, n_genes))

    def embedding(self, n_cells: int) -> np.ndarray:
        """W in the AnnData's order, with the cells that were not fitted at the origin."""
        factors = np.zeros((n_cells, self.fit.model.n_comps))
        factors[self.cells] = self.fit.model.factors
        return factors

    def frames(self, n_cells: int, n_genes: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        model = self.fit.model

        def frame(
            parts: dict[str, str], extra: dict[str, np.ndarray], rows: np.ndarray, size: int
        ) -> pd.DataFrame:
            arrays = {
                f"{label}_{name}": getattr(link, field)
                for name, link in zip(LINKS, model.links, strict=False)
                for field, label in parts.items()
            } | extra
            names = [f"{label}_{k}" for label, array in arrays.items() for k in range(array.shape[1])]
            return pd.DataFrame(np.hstack([*arrays.values()]), rows, names).reindex(range(size))

        of_cells, of_genes = {"W": model.factors}, {"log_theta": model.log_theta[:, None]}
        for name, link in zip(LINKS, model.links, strict=False):
            if (levels := link.levels) is not None:
                of_cells[f"level_{name}"] = levels.codes[:, None]
                of_cells[f"level_weight_{name}"] = levels.weights[levels.codes, None]
                of_genes[f"effect_{name}"] = levels.effects
        if self.axes is not None:
            of_genes |= {f"axes_{name}": part for name, part in self.axes._asdict().items()}
        return frame(_CELL_PARTS, of_cells, self.cells, n_cells), frame(
            _GENE_PARTS, of_genes, self.genes, n_genes
        )

    def summary(self) -> dict[str, Any]:
        fit = self.fit
        return {
            **self.description,
            "epsilon": float(fit.epsilon),
            "n_comps": fit.model.n_comps,
            "n_cells": len(self.cells),
            "n_genes": len(self.genes),
            "objective": float(fit.trace[-1]),
            "loglik": fit.loglik,
            "penalty": fit.penalty,
            "trace": fit.trace,
            "converged": bool(fit.converged),
        }


def description_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The formulas and options in a stored summary."""
    return {name: value for name, value in summary.items() if name.endswith(_DESCRIBING)}


def weights_layer(key: str) -> str:
    return "zinb_weights" if key == WAVE_FIT.key else f"{key}_weights"


def write_fit(
    adata: AnnData,
    key: str,
    counts: Counts,
    main: IndexedFit,
    latent: IndexedFit | None,
    embedding: tuple[np.ndarray, np.ndarray] | None,
    weights: Any,
    params: dict[str, Any],
) -> None:
    """Replace all that an earlier fit stored under this key."""
    fit_id = zlib.crc32(main.fit.model.gene_parameters().tobytes())
    record = WAVE_FIT.stamped(
        {"params": params, "fit_id": fit_id, "shape": np.array(adata.shape), **main.summary()}
    )
    cells, genes = fingerprinted(*main.frames(*adata.shape), counts)
    cells = cells.assign(fit_id=fit_id).set_axis(adata.obs_names)
    genes = genes.assign(fit_id=fit_id).set_axis(adata.var_names)
    latent_cells = latent_genes = None
    points, loadings = embedding or (None, None)
    if latent is not None:
        record["latent"] = latent.summary()
        latent_cells, latent_genes = latent.frames(*adata.shape)
        # The two models code the genes' covariates alike, and the weights model has all genes.
        for name in latent_genes.columns[latent_genes.columns.str.startswith("V_")]:
            latent_genes[name] = genes[name].to_numpy()
        latent_cells.index, latent_genes.index = adata.obs_names, adata.var_names

    for slot, name, value in (
        ("obsm", f"{key}_cells", cells),
        ("varm", f"{key}_genes", genes),
        ("obsm", f"{key}_latent_cells", latent_cells),
        ("varm", f"{key}_latent_genes", latent_genes),
        ("obsm", f"X_{key}", points),
        ("varm", f"{key}_loadings", loadings),
        ("layers", weights_layer(key), weights),
    ):
        if value is not None:
            getattr(adata, slot)[name] = value
        elif WAVE_FIT.is_at(adata, key):
            getattr(adata, slot).pop(name, None)
    adata.uns[key] = record


def read_parameters(adata: AnnData, key: str) -> WaveModel:
    """The weights model in the AnnData's order, whatever its counts now are."""
    return _model(*_frames(adata, key))


def read_latent_model(adata: AnnData, key: str) -> WaveModel:
    """The latent model in the AnnData's order. Read the weights model first, for its checks."""
    cells, genes = adata.obsm.get(f"{key}_latent_cells"), adata.varm.get(f"{key}_latent_genes")
    if cells is None or genes is None:
        raise ValueError(f"The latent model of `uns[{key!r}]` was removed from `obsm` or `varm`. {_REFIT}")
    return _model(loaded(cells), loaded(genes))


def read_axes(adata: AnnData, key: str) -> Axes:
    """Those of the default embedding in the AnnData's order, with NaN outside the latent genes."""
    genes = loaded(adata.varm[f"{key}_latent_genes"])
    return Axes(*(_part(genes, f"axes_{name}") for name in Axes._fields))


def stored_ridges(model: WaveModel, summary: Mapping[str, Any]) -> Ridges:
    """The penalty under which a model was fitted, whatever cells and genes it has now."""
    return model.ridges(float(summary["epsilon"]), (int(summary["n_cells"]), int(summary["n_genes"])))


def _frames(adata: AnnData, key: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    record = WAVE_FIT.read(adata, key)
    cells, genes = loaded(adata.obsm.get(f"{key}_cells")), loaded(adata.varm.get(f"{key}_genes"))
    if not (belongs(cells, record) and belongs(genes, record)):
        raise ValueError(
            f"Some cells or genes are not those of the fit in `uns[{key!r}]`; was the object concatenated? {_REFIT}"
        )
    return cells, genes


def read_model(adata: AnnData, key: str, counts: Counts) -> WaveModel:
    """The weights model in the AnnData's order, once it is known to belong to these counts."""
    record, (cells, genes) = WAVE_FIT.read(adata, key), _frames(adata, key)
    if has_changed(cells, genes, record["shape"], counts):
        source = record["params"].get("layer")
        raise ValueError(
            f"These counts differ from those that `uns[{key!r}]` was fitted to, in "
            f"{'`X`' if source in (None, 'X') else f'layer {source!r}'}. {_REFIT}"
        )
    return _model(cells, genes)


def fitted_totals(adata: AnnData, key: str) -> np.ndarray:
    """Each gene's counts in the cells of the fit."""
    return _frames(adata, key)[1]["total"].to_numpy()


def fitted_features(adata: AnnData, key: str) -> np.ndarray:
    """A mask of those whose counts the fit has seen."""
    return fitted_totals(adata, key) > 0


def _part(frame: pd.DataFrame, label: str) -> np.ndarray:
    return frame[[name for name in frame if name.rpartition("_")[0] == label]].to_numpy(float)


def _levels(cells: pd.DataFrame, genes: pd.DataFrame, link: str) -> Levels | None:
    if not (effects := _part(genes, f"effect_{link}")).shape[1]:
        return None
    codes, own = (_part(cells, f"{label}_{link}")[:, 0] for label in ("level", "level_weight"))
    weights, fitted = np.full(effects.shape[1], np.nan), ~np.isnan(codes)
    codes = np.where(fitted, codes, 0).astype(int)
    weights[codes[fitted]] = own[fitted]
    return Levels(codes, np.nan_to_num(weights, nan=1 / len(weights)), effects)


def _model(cells: pd.DataFrame, genes: pd.DataFrame) -> WaveModel:
    links = tuple(
        Link(
            **{field: _part(cells, f"{label}_{name}") for field, label in _CELL_PARTS.items()},
            **{field: _part(genes, f"{label}_{name}") for field, label in _GENE_PARTS.items()},
            levels=_levels(cells, genes, name),
        )
        for name in LINKS
        if any(f"_{name}_" in column for column in cells)
    )
    return WaveModel(links, _part(cells, "W"), _part(genes, "log_theta")[:, 0])
