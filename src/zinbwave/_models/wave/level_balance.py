"""Moves into and out of the effects of levels that leave the predictors as they are, and lower the penalty."""

from dataclasses import replace

import numpy as np

from ..._numerics.linalg import eliminate
from .model import Link, Ridges, WaveModel


def with_levels_balanced(model: WaveModel, ridges: Ridges) -> WaveModel:
    if model.levels is None:
        return model
    links = tuple(
        _with_columns_balanced(_with_cells_balanced(link, gamma, ridges.effects), beta, ridges.effects)
        for link, beta, gamma in zip(model.links, ridges.beta, ridges.gamma, strict=True)
    )
    sides = [(link.levels, link.alpha) for link in links if link.levels is not None]
    # W enters every link, so it can hand over a level's mean only if all take it.
    if not model.n_comps or len(sides) < len(links):
        return replace(model, links=links)
    shift = model.levels.best_shift(
        model.factors, np.full(model.n_comps, ridges.factors), sides, ridges.effects
    )
    links = tuple(
        replace(link, levels=levels.shifted(alpha, shift))
        for link, (levels, alpha) in zip(links, sides, strict=True)
    )
    return replace(model, links=links, factors=model.factors - shift[model.levels.codes])


def _with_cells_balanced(link: Link, gamma_ridge: np.ndarray, ridge: float) -> Link:
    if (levels := link.levels) is None:
        return link
    shift = levels.best_shift(link.gamma, gamma_ridge, [(levels, link.gene_design)], ridge)
    return replace(
        link, gamma=link.gamma - shift[levels.codes], levels=levels.shifted(link.gene_design, shift)
    )


def _with_columns_balanced(link: Link, beta_ridge: np.ndarray, ridge: float) -> Link:
    """With the columns that are constant within levels, as the intercept is."""
    if (levels := link.levels) is None:
        return link
    means, design = levels.means(link.cell_design), link.cell_design
    nested = np.abs(design - means[levels.codes]).max(0) <= 1e-9 * np.abs(design).max(0)
    means, beta = means[:, nested], link.beta.copy()
    weighted = ridge * levels.weights[:, None] * means
    system = np.repeat([means.T @ weighted + np.diag(beta_ridge[nested])], len(beta), 0)
    shift = eliminate(system, levels.effects @ weighted - beta[:, nested] * beta_ridge[nested]).solution
    beta[:, nested] += shift
    return replace(link, beta=beta, levels=levels.shifted(-shift, means))
