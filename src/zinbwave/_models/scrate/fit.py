"""Fit and compare the four models, a batch of genes at a time."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.walk import DENSE_ENTRIES, chunks
from .cells import Cells
from .families import MODELS, Family
from .mode import Mode, find_mode
from .posterior import MAX_PARETO_K, Posterior, explore, log_evidence
from .summaries import ESTIMATES
from .table import Table, largest, tabulate

MAX_BATCH_GENES = 1024
#: The models that each one contains. The first gives its search a start.
NESTED = {"P": (), "NB": ("P",), "ZIP": ("P",), "ZINB": ("NB", "ZIP")}
UNRELIABLE, FAILED = "unreliable", "failed"
#: With fewer positive counts, leaving one out leaves little but the prior.
MIN_CELLS_SEEN = 3
MAX_REFITS = 4
_MODE_GAIN, _LIKELIHOOD_GAIN = 0.05, 0.003


def compare_models(
    counts: Counts,
    genes: np.ndarray,
    cells: Cells,
    priors: str,
    rng: np.random.Generator,
    done: Callable[[int], object],
) -> dict[str, np.ndarray]:
    """Columns of results for the genes at some positions."""
    shift = lattice_shift(cells, rng)
    jobs = [
        genes[chunk] for chunk in chunks(len(genes), max(counts.n_cells, DENSE_ENTRIES / MAX_BATCH_GENES))
    ]
    parts = []
    results = counts.map_jobs(
        lambda job: _compare(tabulate(counts.transposed[job], cells), priors, shift), jobs, len(genes)
    )
    for job, part in zip(jobs, results, strict=True):
        parts.append(part)
        done(len(job))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def lattice_shift(cells: Cells, rng: np.random.Generator) -> np.ndarray:
    """All genes share it, so that a gene's result does not depend on which others are fitted."""
    return rng.random(2 + cells.n_factors)


def fit_models(table: Table, priors: str, shift: np.ndarray) -> tuple[dict[str, Mode], dict[str, Posterior]]:
    cells = table.cells
    modes: dict[str, Mode] = {}
    for name in MODELS:
        if name == "P":
            point = np.full((table.n_genes, cells.n_factors), -1.0)
            coefficients = np.zeros((len(cells.owner), table.n_genes))
            coefficients[0] = np.log(table.total(table.rows[:, 0]) / np.exp(cells.offset).sum())
        else:
            simpler = modes[NESTED[name][0]]
            point = np.insert(simpler.point, int(name == "ZINB"), -1.0, axis=1)
            coefficients = simpler.coefficients
        modes[name] = find_mode(table, Family(name, priors, cells), point, coefficients, _MODE_GAIN)
    return modes, {name: explore(table, Family(name, priors, cells), modes[name], shift) for name in MODELS}


@np.errstate(all="ignore")  # a gene that overflows is reported by its status
def _compare(table: Table, priors: str, shift: np.ndarray) -> dict[str, np.ndarray]:
    modes, posteriors = fit_models(table, priors, shift)
    n_seen = table.total(table.rows[:, 0] > 0).round()
    n_refits = _refit_without(table, priors, shift, modes, posteriors, n_seen >= MIN_CELLS_SEEN)

    columns = {"detected": n_seen / len(table.cells.depth)}
    for name, posterior in posteriors.items():
        own, elpd = posterior.columns, table.total(posterior.left_out)
        row_k = np.maximum.reduceat(posterior.row_k.max(1), table.first_tile)
        kept = {
            "elpd": elpd,
            "se": table.standard_error(posterior.left_out),
            "p_loo": own["log_density"] - elpd,
            "pareto_k": np.maximum(own["pareto_k"], row_k),
        } | {label: values for label, values in own.items() if label.startswith(ESTIMATES)}
        columns |= {f"{label}_{name}": values for label, values in kept.items()}
    for first, second in combinations(MODELS, 2):
        difference = posteriors[first].left_out - posteriors[second].left_out
        columns[f"se_{first}_{second}"] = table.standard_error(difference)

    pareto_k = np.fmax.reduce([columns[f"pareto_k_{name}"] for name in MODELS])
    sampled_well = np.all([posterior.columns["sampled_well"] for posterior in posteriors.values()], axis=0)
    sampled_well &= np.all([mode.converged for mode in modes.values()], axis=0)
    finite = np.isfinite([columns[f"elpd_{name}"] for name in MODELS]).all(0)
    return (
        columns
        | _criteria(table, modes)
        | {
            "pareto_k": pareto_k,
            "n_draws": np.max([posterior.columns["n_draws"] for posterior in posteriors.values()], axis=0),
            "n_refits": n_refits,
            "status": np.select(
                [~finite, n_seen < MIN_CELLS_SEEN, ~sampled_well | (pareto_k > MAX_PARETO_K)],
                [FAILED, f"seen in under {MIN_CELLS_SEEN} cells", UNRELIABLE],
                "ok",
            ),
        }
    )


def _refit_without(
    table: Table,
    priors: str,
    shift: np.ndarray,
    modes: dict[str, Mode],
    posteriors: dict[str, Posterior],
    eligible: np.ndarray,
) -> np.ndarray:
    """Where weights cannot stand in for leaving a cell out, really leave it out. Returns how often, by gene.

    Its density is then the ratio of the evidence with it to that without. All four models are refitted,
    so that their differences stay on one footing.
    """
    row_k = np.max([posterior.row_k for posterior in posteriors.values()], axis=0)
    failing = (row_k > MAX_PARETO_K) & np.repeat(eligible, table.n_tiles)[:, None]
    genes, tile, row = largest(np.where(failing, row_k, -np.inf), table.n_tiles, MAX_REFITS)
    if len(genes):
        less = table.without(genes, tile, row)
        for name, posterior in posteriors.items():
            family, start = Family(name, priors, table.cells), modes[name]
            mode = find_mode(less, family, start.point[genes], start.coefficients[:, genes], _MODE_GAIN)
            evidence, posterior.row_k[tile, row] = log_evidence(less, family, mode, shift)
            posterior.left_out[tile, row] = posterior.columns["log_evidence"][genes] - evidence
    return np.bincount(genes, minlength=table.n_genes)


def _criteria(table: Table, modes: dict[str, Mode]) -> dict[str, np.ndarray]:
    """AIC and BIC, from the greatest likelihoods with every level as a fixed effect."""
    columns: dict[str, np.ndarray] = {}
    greatest: dict[str, np.ndarray] = {}
    for name, mode in modes.items():
        flat = Family(name, None, table.cells)
        found = find_mode(table, flat, mode.point[:, : flat.size], mode.coefficients, _LIKELIHOOD_GAIN)
        # A maximum on the boundary is that of a nested model.
        greatest[name] = np.max([found.value, *(greatest[nested] for nested in NESTED[name])], axis=0)
        n_parameters = table.cells.rank + flat.size
        columns[f"aic_{name}"] = 2 * n_parameters - 2 * greatest[name]
        columns[f"bic_{name}"] = np.log(len(table.cells.depth)) * n_parameters - 2 * greatest[name]
    return columns
