"""The numbers of cells of each type in each sample, and the design of a comparison of their proportions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._de.abundance import AbundanceDesign
from .._numerics.strata import Strata, indicators
from .._runtime.arguments import listing
from .._runtime.messages import log
from .annotations import Annotations
from .columns import as_list, known_labels
from .factors import NotEstimableError, check_width
from .terms import covariate_terms


class SampleCounts(NamedTuple):
    """A row for each sample and group that has cells."""

    counts: np.ndarray  # (rows x cell types)
    cell_types: pd.Index
    samples: pd.Categorical
    groups: pd.Categorical
    covariates: dict[str, np.ndarray]  # (rows x columns) of each

    def split_groups(self, reference: object) -> tuple[list[str], list[str]]:
        """Return the tested groups and the reference groups. None is the first group."""
        labels = list(self.groups.categories)
        references = labels[:1] if reference is None else known_labels("reference", reference, labels)
        if not references or not (tested := [label for label in labels if label not in references]):
            raise ValueError(
                f"`groupby` needs a `reference` and at least one other group; its groups are {listing(labels)}."
            )
        return tested, references

    def build_design(self, group: str, references: Sequence[str]) -> tuple[np.ndarray, AbundanceDesign]:
        """Return the row indices of one comparison, and its design. It is paired if most samples are on both sides."""
        rows = np.flatnonzero(self.groups.isin([group, *references]))
        in_group, samples = np.asarray(self.groups[rows] == group), Strata.of(self.samples.codes[rows]).codes
        if min(np.unique(samples[side]).size for side in (in_group, ~in_group)) < 2:
            raise NotEstimableError(
                f"{group!r} against {listing(references)} needs 2 or more samples on each side. Check `sample_key`."
            )
        paired_count = len(np.intersect1d(samples[in_group], samples[~in_group]))
        is_paired = 2 * paired_count >= samples.max() + 1
        blocks = Strata.of(samples * is_paired)
        # Columns that the blocks explain, such as a paired donor's age, drop out of the basis.
        columns = np.hstack(
            [np.zeros((len(rows), 1)), *(values[rows] for values in self.covariates.values())]
        )
        scaled = (columns - blocks.means(columns)[blocks.codes]) / np.linalg.norm(columns, axis=0).clip(
            1e-100
        )
        basis, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
        basis = basis[:, singular_values > 1e-9]
        design = AbundanceDesign(in_group, basis, blocks.codes)
        contrast = in_group - blocks.means(in_group * 1.0)[blocks.codes]
        if np.linalg.norm(contrast - basis @ (contrast @ basis)) < 1e-6 or design.residual_df < 1:
            raise NotEstimableError(
                f"{group!r} is confounded with `covariates` ({listing(self.covariates)}), or its {len(rows)} samples "
                "leave no residual degrees of freedom. Drop a covariate."
            )
        if is_paired:
            log(f"{group!r} is paired with the reference in {paired_count} samples")
        return rows, design


def count_cells(
    annotations: Annotations,
    cell_type_key: str,
    groupby: str,
    sample_key: str,
    covariates: str | Sequence[str] | None,
) -> SampleCounts:
    keys = {"cell_type_key": cell_type_key, "groupby": groupby, "sample_key": sample_key}
    labels = [annotations.labels(name, argument) for argument, name in keys.items()]
    if len(set(keys.values())) < len(keys):
        raise ValueError(
            f"`cell_type_key`, `groupby` and `sample_key` must differ; got {listing(keys.values())}."
        )
    cells = np.flatnonzero(np.all([column.codes >= 0 for column in labels], axis=0))
    if unlabelled_count := len(annotations.obs) - len(cells):
        log(f"leaving out {unlabelled_count:,} cells without a label")
    cell_types, groups, samples = (column[cells].remove_unused_categories() for column in labels)
    if len(cell_types.categories) < 2:
        raise ValueError(
            f"Proportions need 2 or more cell types; {cell_type_key!r} has {listing(cell_types.categories)}."
        )
    rows = Strata.of(groups.codes, samples.codes)
    counts = (indicators(rows.codes).T @ indicators(cell_types.codes)).toarray().astype(np.int64)
    if (np.count_nonzero(counts, axis=1) == 1).all() or counts.max() == 1:
        raise ValueError(
            f"No sample of {sample_key!r} has several cells and several levels of {cell_type_key!r}. Proportions "
            "need a row for each cell, in unsorted samples."
        )

    check_width(annotations.covariate_widths(covariates, cells))
    annotations.check_covariates_vary(covariates, cells)
    sample_covariates = {}
    for term in covariate_terms(annotations, as_list(covariates), cells):
        sample_covariates[term.name] = means = rows.means(term.matrix)
        if term.categorical and not np.allclose(means, means.round()):
            raise ValueError(
                f"`covariates`: {term.name!r} varies within the samples of {sample_key!r}. Leave it out, or make "
                "`sample_key` a column that combines the two."
            )
    return SampleCounts(
        counts, cell_types.categories, samples[rows.first], groups[rows.first], sample_covariates
    )
