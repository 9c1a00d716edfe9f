"""A line for each decision that a test made because the caller left it open."""

from collections.abc import Sequence

import numpy as np

from .._runtime.arguments import listing
from .._runtime.messages import announce, warn
from .clusterings import ClusteringChoice
from .plan import Plan
from .replicates import ReplicateChoice


def announce_unit(plan: Plan, choice: ReplicateChoice | None) -> None:
    """`choice` is None if no column was looked for."""
    if (sampling := plan.sampling) is not None:
        pairing = "paired" if sampling.paired else "partly paired" if sampling.partly_paired else "unpaired"
        has_groups = plan.choice is not None or sampling.divider is not None
        missing_count = np.count_nonzero(sampling.names.isna())
        announce(
            f"unit of replication: the {len(sampling.names.categories):,} levels of `obs[{sampling.key!r}]`"
            + (f", {pairing}" if has_groups else "")
            + (f", without {missing_count:,} cells that have none" if missing_count else "")
            + (
                f"; {listing(sampling.unreplicated, 3)} has one, whose own traits count as effects"
                if sampling.unreplicated
                else ""
            )
            + " (`sample_key=False` tests cells)"
        )
    elif choice is None:
        announce("unit of replication: cells (only `sample_key` makes this test one across samples)")
    elif choice.unreplicated is not None:
        warn(
            f"Each group is one sample of `obs[{choice.unreplicated!r}]`, so cells are the replicates, and the result "
            "describes these samples only: it cannot separate the groups' effect from variation between samples. "
            "`sample_key=False` silences this warning."
        )
    elif choice.crossed:
        announce(
            f"unit of replication: cells (if {listing(choice.crossed, 3)} holds donors, "
            f"`sample_key={choice.crossed[0]!r}` tests across them)"
        )
    else:
        announce("unit of replication: cells")


def announce_dropped_samples(plan: Plan) -> None:
    if plan.sampling is not None and (dropped := plan.sampling.dropped):
        announce(
            f"samples dropped: {len(dropped):,} with under `min_cells={plan.min_cells}` cells ({listing(dropped, 3)})"
        )


def announce_cross_fitting(choice: ClusteringChoice) -> None:
    if choice.reason is not None:
        state, argument = ("off", True) if choice.column is None else ("on", False)
        announce(f"cross-fitting: {state}, as {choice.reason} (`clustered={argument}` overrides)")


def announce_model(weights_shares: Sequence[float] | None, depth_source: str | None) -> None:
    """`weights_shares` is None if the caller chose the weights, and `depth_source` if the genes gave the depths."""
    parts = []
    if weights_shares is not None:
        used = np.count_nonzero(weights_shares)
        parts.append(
            f"weights: used in {used:,} of {len(weights_shares):,} tests (weights_share up to {max(weights_shares):.2f})"
            if used
            else "weights: not used, as these counts show no excess zeros that cost power"
        )
    if depth_source is not None:
        parts.append(f"size factors: {depth_source}, as the object holds few of the cells' genes")
    if parts:
        announce("; ".join(parts))
