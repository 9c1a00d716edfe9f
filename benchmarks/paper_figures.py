"""Redraw Figures 1 to 6 of Van den Berge et al. (2018), and print the numbers behind each claim."""

import argparse
from pathlib import Path

import matplotlib
import scanpy as sc
from paper import dispersions, enrichment, mock, power, simulator
from paper.study import Study

PARTS = {
    "1": dispersions.figure_1,
    "2": dispersions.figure_2,
    "3": power.figure_3,
    "4": power.figure_4,
    "5": mock.figure_5,
    "6": enrichment.figure_6,
    "restored": dispersions.restored,
    "cost": power.cost,
    "simulator": simulator.resemblance,
    "speed": simulator.speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of .h5ad files and xcell.gmt that docs/methods/data.md lists"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "figures")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--cache", type=Path, help="keep test results here, and reuse them; empty it after a change"
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the simulations and mock groups")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    matplotlib.use("Agg")
    sc.settings.verbosity = "error"
    for part in arguments.only:
        PARTS[part](Study(arguments.data, arguments.out, arguments.cache, arguments.seed))
