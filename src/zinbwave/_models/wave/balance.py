"""Moves that leave ZINB-WaVE's predictors as they are, and lower its penalty.

Alternating between genes and cells crawls along these directions, so they are solved outright.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from .level_balance import with_levels_balanced
from .model import Ridges, WaveModel

_RANK_TOLERANCE = 1e-12


def rebalance_model(model: WaveModel, ridges: Ridges) -> WaveModel:
    links, model = [], with_levels_balanced(model, ridges)
    for link, beta_ridge, gamma_ridge in zip(model.links, ridges.beta, ridges.gamma, strict=True):
        known = np.hstack([link.cell_design, model.factors])
        coefficients = np.hstack([link.beta, link.alpha])
        ridge = np.append(beta_ridge, [ridges.alpha] * model.n_comps)
        shift = _solve_shift(link.gamma, gamma_ridge, known, [(coefficients, ridge, link.gene_design)])
        beta, alpha = np.split(coefficients + link.gene_design @ shift.T, [len(beta_ridge)], axis=1)
        links.append(replace(link, gamma=link.gamma - known @ shift, beta=beta, alpha=alpha))
    model = replace(model, links=tuple(links))
    return _with_even_scales(_with_design_out_of_factors(model, ridges)) if model.n_comps else model


def _solve_shift(
    of_cells: np.ndarray,
    cell_ridge: np.ndarray,
    cell_design: np.ndarray,
    gene_sides: list[tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> np.ndarray:
    """The C of least penalty in `of_cells - cell_design @ C` and each `of_genes + gene_design @ C.T`."""
    system = np.kron(cell_design.T @ cell_design, np.diag(cell_ridge))
    target = cell_design.T @ of_cells * cell_ridge
    for of_genes, ridge, gene_design in gene_sides:
        system += np.kron(np.diag(ridge), gene_design.T @ gene_design)
        target -= ridge[:, None] * (of_genes.T @ gene_design)
    # Ridges span fifteen orders of magnitude, so equilibrate before judging the rank.
    size = np.sqrt(np.where(np.diag(system) > 0, np.diag(system), 1.0))
    solution = np.linalg.lstsq(system / np.outer(size, size), target.ravel() / size, rcond=_RANK_TOLERANCE)[0]
    return (solution / size).reshape(target.shape)


def _with_design_out_of_factors(model: WaveModel, ridges: Ridges) -> WaveModel:
    """W enters every link, so it can hand over only the columns that all their designs have."""
    first = model.links[0].cell_design
    matches = [_match_columns(first, link.cell_design) for link in model.links]
    shared = np.logical_and.reduce([match.any(1) for match in matches])
    design, places = first[:, shared], [match[shared] for match in matches]
    sides = [
        (link.beta @ place.T, place @ ridge, link.alpha)
        for link, ridge, place in zip(model.links, ridges.beta, places, strict=True)
    ]
    shift = _solve_shift(model.factors, np.full(model.n_comps, ridges.factors), design, sides)
    links = tuple(
        replace(link, beta=link.beta + link.alpha @ shift.T @ place)
        for link, place in zip(model.links, places, strict=True)
    )
    return replace(model, links=links, factors=model.factors - design @ shift)


def _match_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each column of `left`, a row that marks the first equal column of `right`, if any."""
    equal = np.array([(right == column[:, None]).all(0) for column in left.T])
    return equal & (equal.cumsum(1) == 1)


def _with_even_scales(model: WaveModel) -> WaveModel:
    """Share each singular value of W alpha' between its two sides, turning W as little as possible."""
    principal = rotate_to_principal_axes(model)
    return _rotate_factors(principal, linalg.orthogonal_procrustes(principal.factors, model.factors)[0])


def rotate_to_principal_axes(model: WaveModel) -> WaveModel:
    """Orthogonal factors of least penalty, largest first, each with its largest loading on mu positive."""
    cell_basis, cell_triangle = np.linalg.qr(model.factors)
    gene_basis, gene_triangle = np.linalg.qr(np.vstack([link.alpha for link in model.links]))
    left, sizes, right = np.linalg.svd(cell_triangle @ gene_triangle.T)
    ratio = (len(model.factors) / len(model.log_theta)) ** 0.25
    alphas = np.split(gene_basis @ right.T * np.sqrt(sizes) / ratio, len(model.links))
    links = tuple(replace(link, alpha=alpha) for link, alpha in zip(model.links, alphas, strict=True))
    largest = alphas[0][np.abs(alphas[0]).argmax(0), np.arange(model.n_comps)]
    unsigned = replace(model, links=links, factors=cell_basis @ left * np.sqrt(sizes) * ratio)
    return _rotate_factors(unsigned, np.diag(np.where(largest < 0, -1.0, 1.0)))


def _rotate_factors(model: WaveModel, rotation: np.ndarray) -> WaveModel:
    links = tuple(replace(link, alpha=link.alpha @ rotation) for link in model.links)
    return replace(model, links=links, factors=model.factors @ rotation)
