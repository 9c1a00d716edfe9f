"""The methods compared, and the files read and written."""

import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import scanpy as sc
from anndata import AnnData, read_h5ad
from matplotlib.figure import Figure
from PIL import Image

import zinbwave as zw

DEFAULT, CALIBRATED = "ZINB test (default)", "Weighted edgeR, calibrated"
SCANPY = {"Wilcoxon": {"method": "wilcoxon"}, "t-test": {"method": "t-test"}}
COLORS = {
    "ZINB": "#000000",
    "edgeR": "#0072B2",
    "DESeq2": "#D55E00",
    "voom": "#009E73",
    "Wilcoxon": "#CC79A7",
    "t-test": "#E69F00",
}


def methods(umi: bool = False) -> dict[str, dict[str, Any]]:
    """Our two calibrated tests, the paper's tests as it ran them, and scanpy's."""
    deseq2 = {"method": "deseq2", "test": "lrt" if umi else "wald", "calibrate": False}
    return {
        DEFAULT: {},
        CALIBRATED: {"method": "edger"},
        "Weighted edgeR": {"method": "edger", "calibrate": False},
        "edgeR": {"method": "edger", "test": "lrt", "calibrate": False, "weights": None},
        "Weighted DESeq2": deseq2,
        "DESeq2": deseq2 | {"weights": None},
        "Weighted voom": {"method": "voom", "calibrate": False},
        "voom": {"method": "voom", "calibrate": False, "weights": None},
        **SCANPY,
    }


def style(label: str) -> dict[str, str]:
    """A colour for each engine, and dashes where there are no weights."""
    if label == CALIBRATED:
        return {"color": "#56B4E9", "linestyle": "-"}
    color = next(color for engine, color in COLORS.items() if engine in label)
    return {"color": color, "linestyle": "-" if label == DEFAULT or label.startswith("Weighted") else "--"}


def run_test(adata: AnnData, arguments: Mapping[str, Any], **shared: Any) -> pd.DataFrame:
    """The last level of `group` against the others. `adata` is fitted first if the method needs that."""
    last = adata.obs["group"].cat.categories[-1]
    if arguments in SCANPY.values():
        logged = AnnData(adata.X.astype("float32"), adata.obs[["group"]], adata.var[[]])
        sc.pp.normalize_total(logged)
        sc.pp.log1p(logged)
        sc.tl.rank_genes_groups(logged, "group", groups=[last], **arguments)
        return sc.get.rank_genes_groups_df(logged, last)
    if "weights" not in arguments and arguments.get("calibrate") is False and "zinbwave" not in adata.uns:
        zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(
        adata, "group", groups=last, sample_key=False, clustered=False, **arguments, **shared
    )
    return zw.get.de_table(adata).drop(columns="group")


def report(title: str, table: pd.DataFrame | pd.Series) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


@dataclass(frozen=True)
class Study:
    """The command's arguments."""

    data: Path
    out: Path
    cache: Path | None
    seed: int

    def read(self, name: str, min_cells: int = 0) -> AnnData:
        adata = read_h5ad(self.data / f"{name}.h5ad")
        adata.uns.clear()
        return adata[:, adata.X.getnnz(0) >= min_cells].copy()

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if self.cache is None:
            return compute()
        path = self.cache / re.sub(r"\W+", "-", f"{name} {self.seed}")
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    def tests(
        self, name: str, adata: AnnData, chosen: Mapping[str, Any], **shared: Any
    ) -> dict[str, pd.DataFrame]:
        return {
            label: self.kept(f"{name} {label}", partial(run_test, adata, arguments, **shared))
            for label, arguments in chosen.items()
        }

    def save(self, figure: Figure, name: str, lettered: Mapping[str, Any] | None = None) -> None:
        for letter, panel in (lettered or {}).items():
            panel.set_title(letter, loc="left", fontweight="bold")
        self.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(path := self.out / f"{name}.png", dpi=90)
        plt.close(figure)
        # A palette makes the files small enough to keep with the manual.
        Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
