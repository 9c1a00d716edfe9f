"""From the model arguments of a ZINB-WaVE fit to its genes, designs and offsets."""

import ast
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._matrix.counts import Counts
from .._matrix.selection import Selection, check_not_empty, select
from .._models.wave.drivers import SAMPLE_SIZE
from .._models.wave.fit import FitSettings
from .._models.wave.levels import MAX_COLUMN_LEVELS, Levels
from .._models.wave.model import Link, WaveModel
from .._models.wave.regression import working_memory
from .._runtime.arguments import check_choice, check_number
from .._runtime.settings import check_fits
from .columns import as_labels, cell_values, check_complete, column
from .factors import MAX_COLUMNS, check_formula, check_varies, check_width, formula_widths, kept_terms
from .formulas import formula_variables, is_computed, parse, syntax, term_variables
from .levels import plain_factors, widest_factor
from .terms import Term, check_size, formula_terms, standardised

MAX_OFFSET = 30


@dataclass(frozen=True)
class ModelArguments:
    """What the user asks of one model; see `fit_zinbwave`."""

    design: str
    gene_design: str
    zero_design: str | None
    zero_inflation: bool
    offset: Any
    zero_offset: Any
    epsilon: float | None
    dispersion: str

    def __post_init__(self) -> None:
        check_choice("dispersion", self.dispersion, ("common", "gene"))
        if self.epsilon is not None:
            check_number("epsilon", self.epsilon, lambda value: value > 0, "a positive number, or None")
        if not isinstance(self.zero_inflation, bool | np.bool_):
            raise TypeError(f"`zero_inflation` must be True or False; got {self.zero_inflation!r}.")
        if not self.zero_inflation and (self.zero_design is not None or self.zero_offset is not None):
            raise ValueError(
                "`zero_design` and `zero_offset` describe the excess zeros, which `zero_inflation=False` "
                "leaves out. Drop them, or keep zero inflation."
            )
        without_genes = self.zero_design is not None and is_empty(self.zero_design, "zero_design")
        if is_empty(self.gene_design, "gene_design") and without_genes and self.zero_offset is None:
            raise ValueError(
                "With `zero_design` and `gene_design` both empty, nothing sets the zero probability. "
                'Make one of them "~ 1", or give `zero_offset`.'
            )
        if is_empty(self.gene_design, "gene_design") and self.offset is None:
            raise ValueError(
                "An empty `gene_design` leaves nothing to account for a cell's depth. Pass its log as `offset`."
            )

    def check_designs(self, obs: pd.DataFrame, latent_design: str | None = None) -> None:
        given = {"design": self.design, "zero_design": self.zero_design, "latent_design": latent_design}
        for argument, formula in given.items():
            if formula is not None:
                check_formula(obs, formula, argument, self.coded_factor(obs, formula, argument))

    def coded_factor(self, obs: pd.DataFrame, formula: str, argument: str) -> str | None:
        """The factor of a design that needs no columns, if it has one. The links cannot have different ones."""
        name = widest_factor(obs, plain_factors(obs, formula, argument=argument))
        if (
            argument == "zero_design"
            and (shared := self.coded_factor(obs, self.design, "design")) is not None
        ):
            name = shared if shared in plain_factors(obs, formula, argument=argument) else None
        if name is None or obs[name].nunique() <= MAX_COLUMN_LEVELS:
            return None
        (factor,) = next(
            term for term in kept_terms(formula, argument) if name in term_variables(term)
        ).factors
        # R's penalty depends on a coding that the formula chooses; that on standardised columns does not.
        own_coding = is_computed(factor) and len(list(ast.iter_child_nodes(syntax(factor)[0]))) > 2
        return None if own_coding and self.epsilon is not None else name

    def settings(self, n_genes: int) -> FitSettings:
        return FitSettings(n_genes if self.epsilon is None else self.epsilon, self.dispersion == "gene")


class WaveProblem(NamedTuple):
    """One model to fit: its data, what is known of it, and how to record it."""

    selection: Selection
    blank: WaveModel
    settings: FitSettings
    description: dict[str, Any]


def is_empty(formula: str, argument: str) -> bool:
    """Whether it is "~ 0". Beside any term, an intercept is implied."""
    return not len(parse(formula, argument))


def wave_problem(
    all_obs: pd.DataFrame,
    var: pd.DataFrame,
    arguments: ModelArguments,
    selection: Selection,
    genes: np.ndarray,
) -> WaveProblem:
    """Gene covariates are coded over `genes`, so that the models of one call share their coding."""
    obs, scaled = all_obs.iloc[selection.cells], arguments.epsilon is None
    gene_design, gene_columns = _gene_design(var.iloc[genes], arguments.gene_design, scaled)
    gene_design = gene_design[pd.Index(genes).get_indexer(selection.genes)]

    def coded(formula: str, argument: str) -> tuple[np.ndarray, np.ndarray, Levels | None, dict[str, Any]]:
        if (name := arguments.coded_factor(obs, formula, argument)) is None:
            return *cell_design(obs, formula, argument, scaled), None, {}
        check_complete(obs[name])
        labels, prefix = as_labels(obs[name]), argument.removesuffix("design")
        if scaled:  # only R's penalty depends on which is first; else no rounding may depend on their names
            labels = labels.reorder_categories(list(labels.unique()))
        design, columns = cell_design(obs, formula, argument, scaled, name)
        levels = Levels.blank(labels.codes.astype(int), len(gene_design), scaled)
        return (
            design,
            columns,
            levels,
            {f"{prefix}factor": name, f"{prefix}levels": labels.categories.to_numpy()},
        )

    design, columns, levels, of_levels = coded(arguments.design, "design")
    offset = read_offset(all_obs, arguments.offset, "offset", selection.cells)
    links = [Link.blank(design, gene_design, offset, levels)]
    description = {
        "design": arguments.design,
        "columns": columns,
        "gene_design": arguments.gene_design,
        "gene_columns": gene_columns,
        "dispersion": arguments.dispersion,
        "zero_inflation": bool(arguments.zero_inflation),
    } | of_levels
    if arguments.zero_inflation:
        of_levels = {f"zero_{name}": value for name, value in of_levels.items()}
        if (formula := arguments.zero_design) is not None:
            design, columns, levels, of_levels = coded(formula, "zero_design")
            if is_empty(formula, "zero_design"):
                design, columns = design[:, :0], columns[:0]
        offset = read_offset(all_obs, arguments.zero_offset, "zero_offset", selection.cells)
        links.append(Link.blank(design, gene_design, offset, levels))
        description |= of_levels | {
            "zero_design": arguments.design if formula is None else formula,
            "zero_columns": columns,
        }
    for name, given in (("offset", arguments.offset), ("zero_offset", arguments.zero_offset)):
        if isinstance(given, str):
            description[name] = given
    return WaveProblem(
        selection, WaveModel.blank(links), arguments.settings(len(selection.genes)), description
    )


def cell_design(
    obs: pd.DataFrame, formula: str, argument: str, scaled: bool, coded: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix, intercept first, and the names of its columns, but for those of a `coded` factor."""
    terms = formula_terms(obs, formula, argument, [coded])
    if coded is not None and obs[coded].nunique() >= len(obs):
        raise ValueError(
            f"In `{argument}`, {coded!r} has a level for each cell. Drop it, or merge its levels."
        )
    check_size(terms, len(obs))
    return with_intercept(standardised(terms) if scaled else terms, len(obs))


def _gene_design(var: pd.DataFrame, formula: str, scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    terms = gene_terms(var, formula)
    check_varies(var, formula, "gene_design")
    matrix, columns = with_intercept(standardised(terms) if scaled else terms, len(var))
    if terms and len(columns) >= min(len(var), MAX_COLUMNS + 1):
        raise ValueError(
            f"`gene_design` has {len(columns):,} columns for {len(var):,} genes; it needs fewer columns than "
            f"genes, and at most {MAX_COLUMNS}. Drop terms, or merge their levels."
        )
    return (matrix[:, :0], columns[:0]) if is_empty(formula, "gene_design") else (matrix, columns)


def gene_terms(var: pd.DataFrame, formula: str) -> list[Term]:
    for name in sorted(formula_variables(formula, "gene_design")):
        check_complete(column(var, name, "gene_design", "var"), "genes")
    check_width(formula_widths(var, formula, "gene_design"))
    return formula_terms(var, formula, "gene_design")


def with_intercept(terms: list[Term], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.hstack([np.ones((n_rows, 1)), *(term.matrix for term in terms)])
    return matrix, np.array(["Intercept", *(name for term in terms for name in term.columns)], object)


def read_offset(obs: pd.DataFrame, offset: Any, argument: str, cells: np.ndarray) -> np.ndarray:
    if offset is None:
        return np.zeros((len(cells), 0))
    values = cell_values(obs, offset, argument, cells)
    if (largest := np.abs(values).max()) > MAX_OFFSET:
        raise ValueError(
            f"`{argument}` is added on the link scale, where {largest:g} is out of all proportion. "
            "Pass the log of a depth, or the logit of a probability."
        )
    return values[:, None]


def check_fit_size(n_cells: int, n_comps: int) -> None:
    """What can be told before any count is read: the needs of the plainest model."""
    size = working_memory(n_cells, 0, 2 + n_comps) + working_memory(
        0, n_cells if n_comps else 0, 3 + 2 * n_comps
    )
    cure = "Fit some of the cells, and place the others with `zw.tl.project`"
    check_fits(
        size,
        f"Fitting {n_cells:,} cells with `n_comps={n_comps}`",
        f"{cure}, or lower `n_comps`; 0 gives weights alone." if n_comps else f"{cure}.",
    )


def select_counts(cell_names: pd.Index, counts: Counts, cells: np.ndarray | None = None) -> Selection:
    """A mask of cells, and their non-empty genes.

    Few cells are copied and sorted by content, so that not even rounding depends on their order. A fit to more
    depends on its sample anyway, and reads them in place.
    """
    if counts.n_cells <= 2 * SAMPLE_SIZE:
        return select(cell_names, counts, cells)
    indices = np.arange(counts.n_cells) if cells is None else np.flatnonzero(cells)
    check_not_empty(cell_names, indices, counts.cell_totals[indices])
    subset = counts.subset(cells)
    genes = subset.gene_totals > 0
    return Selection(subset.subset(genes=genes), indices, np.flatnonzero(genes))


def latent_selection(cell_names: pd.Index, counts: Counts, mask: np.ndarray, n_comps: int) -> Selection:
    """The genes of a mask, and the cells that have counts in them."""
    chosen = counts.subset(genes=mask)
    shape = np.count_nonzero(chosen.cell_totals), np.count_nonzero(chosen.gene_totals)
    if n_comps >= min(shape):
        raise ValueError(
            f"`n_comps={n_comps}` must be below the number of cells ({shape[0]}) and of latent genes ({shape[1]}) "
            "with counts. Lower it; `n_comps=0` gives weights alone."
        )
    selection = select_counts(cell_names, chosen, chosen.cell_totals > 0)
    return Selection(selection.counts, selection.cells, np.flatnonzero(mask)[selection.genes])
