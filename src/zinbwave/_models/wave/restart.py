"""A second start for very overdispersed counts, whose zeros either inflation or the dispersion can explain.

The usual start errs towards inflation. The other optimum is found from the fit without any.
"""

from dataclasses import replace

import numpy as np

from .backend import Backend
from .fit import FitSettings, WaveFit, fit_wave
from .model import WaveModel

#: From this theta up, the NB alone has too few zeros to compete.
MAX_THETA = 0.5
#: What a parameter of the zero model can gain by chance, with room to spare.
CHANCE_GAIN = 3.0
INITIAL_LOGIT_PI = -4.0


def refit_from_nb(backend: Backend, start: WaveModel, first: WaveFit, settings: FitSettings) -> WaveFit:
    """`first` is the fit from `start`. Returns the better of the two optima, if there may be two."""
    mean, *inflation = start.links
    if start.n_comps or not inflation or not inflation[0].has_intercept:
        return first
    if np.median(first.model.log_theta) >= np.log(MAX_THETA):
        return first
    nb_fit, zero = fit_wave(backend, replace(start, links=(mean,)), settings), inflation[0]
    if nb_fit.trace[-1] + CHANCE_GAIN * (zero.beta.size + zero.gamma.size) < first.trace[-1]:
        return first
    beta = np.zeros_like(zero.beta)
    beta[:, 0] = INITIAL_LOGIT_PI - zero.offset.sum(1).mean()
    second = fit_wave(
        backend, replace(nb_fit.model, links=(*nb_fit.model.links, replace(zero, beta=beta))), settings
    )
    return second if second.trace[-1] > first.trace[-1] else first
