"""The cells or samples that a test compares, with their labels and terms."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._de.experiment import Experiment
from .._de.groups import FEW_LEVELS
from .._runtime.arguments import listing
from .annotations import Annotations
from .arguments import DesignArguments
from .cell_sums import CellSums
from .columns import as_list
from .dataset import Dataset
from .factors import NotEstimableError, check_width, formula_widths
from .levels import plain_factors, untested_factors, widest_factor
from .samples import CELLS_INSTEAD, Sampling, describes_samples, pairing, varying_samples
from .terms import Term, coded_term, covariate_terms, formula_terms, written_terms


class Units(NamedTuple):
    """The cells or samples of one split, with their labels and terms."""

    experiment: Experiment
    labels: pd.Categorical | None
    formula: list[Term]  # as written, if there are no labels
    covariates: list[Term]
    cells: np.ndarray | None = None  # their indices, if they are not summed
    samples: np.ndarray | None = None  # each row's sample code, if samples are the replicates


class UnitMaker:
    """Makes the units of any of the labelled cells. `general` tests take blocks, and terms that vary within samples."""

    def __init__(
        self,
        annotations: Annotations,
        arguments: DesignArguments,
        sampling: Sampling | None,
        general: bool,
        absorbed: Collection[str] = (),
        coded: bool = False,
    ) -> None:
        """If `coded`, the widest factor among the covariates gets codes in place of columns."""
        self._annotations, self._arguments, self._sampling, self._general = (
            annotations,
            arguments,
            sampling,
            general,
        )
        self._absorbed = absorbed if sampling is None else sampling.absorbed
        self._inherits, obs = arguments.design is None and arguments.covariates is None, annotations.obs
        if coded and arguments.groupby is None:
            self._absorbed = as_list(widest_factor(obs, untested_factors(obs, arguments), FEW_LEVELS + 1))
        elif coded:
            formula = annotations.fitted_formula() if self._inherits else arguments.design
            self._absorbed = as_list(
                widest_factor(obs, plain_factors(obs, formula, arguments.covariates, [arguments.groupby]))
            )
        self._coded = list(self._absorbed) if coded else []
        self._covariates = [name for name in as_list(arguments.covariates) if name not in self._absorbed]

    def check_width(self, cells: np.ndarray) -> None:
        arguments, sampling = self._arguments, self._sampling
        widths = self._annotations.covariate_widths(self._covariates, cells)
        if arguments.design is not None:
            widths |= formula_widths(
                self._annotations.obs[cells], arguments.design, "design", [arguments.groupby, *self._absorbed]
            )
        if sampling is not None and sampling.paired and not self._general:
            widths[sampling.key] = len(sampling.names[cells].unique()) - 1
        check_width(widths)

    def can_sum(self, cells: np.ndarray) -> bool:
        """Whether a mask of cells is tested as sums."""
        if (sampling := self._sampling) is None or sampling.partly_paired:
            return False
        cells = sampling.large(cells)
        if not cells.any():
            return False
        formula, covariates, _ = self.terms(np.flatnonzero(cells))
        sums, names = sampling.sums(cells), sampling.names[cells]
        return not any(len(varying_samples(term, sums, names)) for term in formula + covariates)

    def summed(self, dataset: Dataset, cells: np.ndarray, labels: pd.Categorical | None) -> CellSums:
        assert self._sampling is not None
        return dataset.summed(self._annotations.obs, cells, self._sampling.sums(cells, labels).codes)

    def units(
        self,
        dataset: Dataset,
        cells: np.ndarray,
        labels: pd.Categorical | None,
        finer: CellSums | None = None,
    ) -> Units:
        """Of a mask of cells. `labels` go with all cells, which may have been summed by `finer` ones."""
        if (sampling := self._sampling) is None:
            return self._of_cells(dataset, cells, labels)
        cells = sampling.large(cells, labels)
        if len((names := sampling.names[cells]).unique()) < 2:
            raise NotEstimableError(f"Under two samples have {sampling.min_cells} cells. Lower `min_cells`.")
        sums = sampling.sums(cells, labels)
        formula, covariates, of_fit = self.terms(np.flatnonzero(cells))
        inherited = [term for term in of_fit if describes_samples(term, sums, names)]
        within = {
            term.name: found
            for term in formula + covariates
            if len(found := varying_samples(term, sums, names))
        }
        if self._general and (within or sampling.partly_paired):
            # The samples may then not get an intercept each, and so absorb nothing.
            unabsorbed = UnitMaker(
                self._annotations, self._arguments, None, True, {sampling.key}.intersection(self._absorbed)
            )
            unabsorbed.check_width(cells)
            return unabsorbed._of_cells(
                dataset, cells, labels, sampling.names.codes, {each.name for each in inherited}
            )
        for name, varying in within.items():
            raise ValueError(
                f"{name!r} varies within the samples {listing(varying, 3)} of {sampling.key!r}, whose cells this "
                f"method sums. Leave out `method`, `test` and `calibrate`, or that term. {CELLS_INSTEAD}"
            )
        blocks = None if sampling.block is None else sampling.codes(sampling.block)[cells]
        experiment, first = (finer or self.summed(dataset, cells, labels)).experiment(
            cells, sums.codes, blocks
        )
        formula, covariates = (
            [replace(term, matrix=term.matrix[first]) for term in terms]
            for terms in (formula, covariates + inherited)
        )
        if (
            sampling.paired
            and not self._general
            and not any(term.variables == {sampling.key} for term in formula)
        ):
            covariates = [
                *(term for term in covariates if term.variables != {sampling.key}),
                pairing(sampling.key, names[first]),
            ]
        labels = None if labels is None else labels[cells][first]
        return Units(experiment, labels, formula, covariates, samples=names.codes[first])

    def _of_cells(
        self,
        dataset: Dataset,
        cells: np.ndarray,
        labels: pd.Categorical | None,
        samples: np.ndarray | None = None,
        inherited: Collection[str] = (),
    ) -> Units:
        """Cells that know their `samples` take only the `inherited` terms from the fit."""
        experiment, cells = dataset.experiment(self._annotations.obs, cells)
        formula, covariates, of_fit = self.terms(cells)
        if samples is not None:
            samples = samples[cells]
            experiment = replace(experiment, sample_of_cells=pd.factorize(samples)[0])
            of_fit = [term for term in of_fit if term.name in inherited]
        return Units(
            experiment,
            None if labels is None else labels[cells],
            formula,
            covariates + of_fit,
            cells,
            samples,
        )

    def terms(self, cells: np.ndarray) -> tuple[list[Term], list[Term], list[Term]]:
        """The formula to take contrasts of, the covariates named, and those inherited from the fit."""
        arguments, obs, without = (
            self._arguments,
            self._annotations.obs.iloc[cells],
            [self._arguments.groupby, *self._absorbed],
        )
        named = covariate_terms(self._annotations, self._covariates, cells)
        coded = [coded_term(obs, name) for name in self._coded]
        if arguments.groupby is None and arguments.design is not None:
            return written_terms(obs, arguments.design, "design", without), named + coded, []
        if self._inherits:
            return [], [], coded + formula_terms(obs, self._annotations.fitted_formula(), "design", without)
        written = [] if arguments.design is None else formula_terms(obs, arguments.design, "design", without)
        return [], coded + written + named, []
