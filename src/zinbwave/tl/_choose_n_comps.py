from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.lazy import loaded
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.genes import latent_mask
from .._anndata.store.kinds import RANKS
from .._design.wave import ModelArguments, WaveProblem, latent_selection, select_counts, wave_problem
from .._models.wave.drivers import compute_information_criteria, fit_ranks
from .._models.wave.ranks import compare_ranks, score_ranks
from .._runtime.arguments import check_choice, check_whole, listing
from .._runtime.messages import log, progress, warn

DEFAULT_RANKS = (0, 1, 2, 3, 5, 7, 10, 15, 20)


def choose_n_comps(
    adata: AnnData,
    n_comps: Iterable[int] | None = None,
    *,
    criterion: Literal["held_out", "aic", "bic"] = "held_out",
    design: str = "~ 1",
    epsilon: float | None = None,
    dispersion: Literal["common", "gene"] = "common",
    gene_design: str = "~ 1",
    zero_design: str | None = None,
    zero_inflation: bool = True,
    offset: Any = None,
    zero_offset: Any = None,
    latent_genes: Any = "auto",
    gene_symbols: str | None = None,
    layer: str | None = None,
    key_added: str = RANKS.key,
    rng: int | np.random.Generator = 0,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Recommend a number of latent factors.

    A tenth of the entries are hidden. The latent model of :func:`fit_zinbwave` is fitted to the rest at
    the largest number, and each smaller one starts from the leading factors of the one before. The
    smallest number that predicts the hidden entries within one standard error of the best is
    recommended. Of more than 4,000 cells, 2,000 are used.

    Parameters
    ----------
    n_comps
        The numbers to try, such as ``range(6)``. None is 0, 1, 2, 3, 5, 7, 10, 15 and 20, as far
        as the data allow.
    criterion
        ``"aic"`` and ``"bic"`` are R zinbwave's, and slower: R's model is fitted to all entries, and every
        parameter counts in full. Either one gives the table both.
    design, epsilon, dispersion, gene_design, zero_design, zero_inflation, offset, zero_offset, latent_genes, gene_symbols
        The model, as in :func:`fit_zinbwave`.
    rng
        Seeds the hidden entries, the subsample and the starting factors.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``: its ``"n_comps"`` is the recommendation, and its
    ``"table"`` has a row for each number. :func:`zinbwave.pl.choose_n_comps` draws them.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.choose_n_comps(adata, [0, 2])
    >>> adata.uns["choose_n_comps"]["n_comps"]
    2
    """
    layer = choose_layer(adata, layer)
    check_output(adata, key_added, copy, RANKS)
    check_choice("criterion", criterion, ("held_out", "aic", "bic"))
    ranks = None if n_comps is None else _checked_ranks(n_comps)
    arguments = ModelArguments(
        design, gene_design, zero_design, zero_inflation, offset, zero_offset, epsilon, dispersion
    )
    obs, var = loaded(adata.obs), loaded(adata.var)
    arguments.check_designs(obs)
    with computing(device):
        counts = read_counts(adata, layer)
        everything = select_counts(adata.obs_names, counts)
        selection = latent_selection(
            obs.index, counts, latent_mask(adata, everything, latent_genes, gene_symbols), max(ranks or [1])
        )
        ranks = ranks or {rank for rank in DEFAULT_RANKS if rank < min(selection.counts.matrix.shape)}
        problem = wave_problem(obs, var, arguments, selection, everything.genes)
        generator = np.random.default_rng(rng)
        with progress("ZINB-WaVE ranks", "sweeps") as bar:
            problem = problem._replace(settings=replace(problem.settings, on_sweep=bar.update))
            if criterion == "held_out":
                table, best = _by_held_out_entries(problem, ranks, epsilon is None, generator)
            else:
                table, best = _by_information_criteria(problem, ranks, generator)

    chosen = best[criterion]
    log(f"recommended: n_comps={chosen}" + ", the most that were tried" * (chosen == max(ranks)))
    params = {"layer": layer, "criterion": criterion, **problem.description}
    adata = writable(adata, copy)
    adata.uns[key_added] = RANKS.stamped({"params": params, "table": table, "best": best, "n_comps": chosen})
    return adata if copy else None


def _by_held_out_entries(
    problem: WaveProblem, ranks: set[int], learnt: bool, rng: np.random.Generator
) -> tuple[pd.DataFrame, dict[str, int]]:
    scores = score_ranks(problem.selection.counts, problem.blank, ranks, problem.settings, learnt, rng)
    columns, best = compare_ranks(dict(scores))
    return pd.DataFrame(columns), {"held_out": best}


def _by_information_criteria(
    problem: WaveProblem, ranks: set[int], rng: np.random.Generator
) -> tuple[pd.DataFrame, dict[str, int]]:
    rows = [
        {"n_comps": fit.model.n_comps}
        | compute_information_criteria(fit, problem.settings.genewise)
        | {"loglik": fit.loglik, "objective": fit.trace[-1], "converged": fit.converged}
        for fit in fit_ranks(problem.selection.counts, problem.blank, ranks, problem.settings, rng)
    ]
    table = pd.DataFrame(rows[::-1])
    if len(unfinished := table["n_comps"][~table["converged"]]):
        warn(f"The fits with {listing(unfinished)} factors did not converge.")
    return table, {name: int(table["n_comps"][table[name].idxmin()]) for name in ("aic", "bic")}


def _checked_ranks(n_comps: Any) -> set[int]:
    ranks = list(n_comps) if isinstance(n_comps, Iterable) else []
    for rank in ranks:
        check_whole("n_comps", rank, 0)
    if len(set(ranks)) < 2:
        raise ValueError(
            f"`n_comps` must list two or more numbers to compare, such as range(6); got {n_comps!r}."
        )
    return set(map(int, ranks))
