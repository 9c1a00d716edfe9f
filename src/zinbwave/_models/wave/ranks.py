"""How many factors the counts bear out, judged by held-out entries."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..._matrix.counts import Counts
from .balance import rotate_to_principal_axes
from .embedding import Prior, estimate_prior, fit_under_prior, initialize_embedding
from .fit import FitSettings, evaluate_model
from .held_out import Split, compare_scores
from .model import WaveModel
from .sampling import sample_cells
from .start import with_principal_components

SUBSAMPLE = 2000
#: A fit that has lost its last factors is near its optimum, and gets at most so many sweeps.
REFIT_SWEEPS = 4
#: A smaller gain of log-likelihood is no reason for more factors, however alike the genes.
MIN_GAIN = 1.0


def score_ranks(
    counts: Counts,
    blank: WaveModel,
    ranks: Collection[int],
    settings: FitSettings,
    learnt: bool,
    rng: np.random.Generator,
) -> Iterator[tuple[int, np.ndarray]]:
    """Each rank with its genes' scores, from the largest down. Unless the penalty is `learnt`, it is that of `settings`."""
    largest = max(ranks)
    sample, cells, genes = sample_cells(counts, SUBSAMPLE, largest, rng)
    start = initialize_embedding(counts, blank, largest).subset(cells, genes)
    split, model = Split.from_counts(sample, rng), with_principal_components(sample, start, largest, rng)
    if learnt:
        model, prior = estimate_prior(split, model, settings)
    else:
        prior = Prior(settings.epsilon / np.sqrt(counts.n_cells * counts.n_genes), True)
    for rank in sorted(ranks, reverse=True):
        # Factors that are zero stay so, which lets all ranks share one compiled kernel.
        point = evaluate_model(split.training, _with_leading_factors(model, rank), prior.ridges(model))
        brief = replace(settings, max_sweeps=None if rank == largest else REFIT_SWEEPS)
        model = rotate_to_principal_axes(fit_under_prior(split.training, point, prior, brief)[0].model)
        yield rank, split.score_model(model)


def _with_leading_factors(model: WaveModel, rank: int) -> WaveModel:
    is_leading = np.arange(model.n_comps) < rank
    links = tuple(replace(link, alpha=link.alpha * is_leading) for link in model.links)
    return replace(model, links=links, factors=model.factors * is_leading)


def compare_ranks(scores: dict[int, np.ndarray]) -> tuple[dict[str, np.ndarray], int]:
    """Each rank's gain over the smallest, and the standard error of its distance from the best.

    Also returns the smallest rank within one standard error of the best.
    """
    ranks = sorted(scores)
    gains = np.cumsum([0, *(compare_scores(scores[b], scores[a])[0] for a, b in pairwise(ranks))])
    errors = np.array([compare_scores(scores[ranks[gains.argmax()]], scores[rank])[1] for rank in ranks])
    columns = {"n_comps": np.array(ranks), "held_out": gains, "held_out_se": errors}
    return columns, ranks[np.argmax(gains + errors.clip(MIN_GAIN) >= gains.max())]
