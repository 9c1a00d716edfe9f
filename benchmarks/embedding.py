"""Measure the embedding, gene-wise dispersions and zingeR: the figures of docs/methods/validation.md.

Usage: python benchmarks/embedding.py DATA_FOLDER [--only accuracy simulated mixing speed zinger] [--repeats 3]

Every timing is one call in a new process, so compiling counts and importing does not. harmonypy and
R zingeR are run if they are installed.
"""

import argparse
import importlib.util
import multiprocessing
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from scipy.spatial import KDTree

import zinbwave as zw

LABELS = {
    "cellbench_rnamix": "mixture",
    "cellbench_dropseq": "group",
    "usoskin": "cell_type",
    "pollen": "Biological_Condition",
    "pollen_top500": "group",
    "islam": "group",
    "campbell": "sex",
    "pbmc3k": "cell_type",
    "pbmc_top1000": "group",
    "pbmc_cd4": "group",
    "kang_ifnb": "cell_type",
    "kang_controls": "cell_type",
    "velmeshev": "cell_type",
}
BATCHES = [
    ("kang_ifnb", "condition"),
    ("kang_controls", "donor"),
    ("velmeshev", "donor"),
    ("pollen", "Coverage_Type"),
]
R_ZINGER = """
suppressMessages(library(zingeR))
counts <- as.matrix(read.table("counts.txt"))
design <- model.matrix(~ readLines("groups.txt"))
write.table(zeroWeightsLS(counts, design, verbose = FALSE), "weights.txt", row.names = FALSE, col.names = FALSE)
"""


def one_call(path: Path, name: str, arguments: dict) -> float:
    sc.settings.verbosity = "error"
    adata, function = ad.read_h5ad(path), getattr(zw.tl, name)
    start = time.perf_counter()
    function(adata, **arguments)
    return time.perf_counter() - start


def timed(path: Path, repeats: int, name: str, **arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seconds = [pool.submit(one_call, path, name, arguments).result() for _ in range(repeats)]
    print(f"{path.stem}: {name}({arguments}): {', '.join(f'{each:.2f}' for each in seconds)} s", flush=True)
    return float(np.median(seconds))


def neighbours(points: np.ndarray, labels: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the labelled cells, and of their 15 nearest other cells."""
    codes = labels.astype("category").cat.codes.to_numpy()
    points, codes = points[codes >= 0], codes[codes >= 0]
    return codes, codes[KDTree(points).query(points, 16)[1][:, 1:]]


def balanced_accuracy(points: np.ndarray, labels: pd.Series) -> float:
    codes, near = neighbours(points, labels)
    votes = (near[..., None] == np.arange(codes.max() + 1)).sum(1).argmax(1)
    return float(pd.Series(votes == codes).groupby(codes).mean().mean())


def same_batch(points: np.ndarray, labels: pd.Series) -> float:
    codes, near = neighbours(points, labels)
    return float((near == codes[:, None]).mean())


def embedded(adata: ad.AnnData, **arguments: object) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Our default; its W, and PCAs of scaled log counts: of scanpy's 2,000 variable genes, and of our latent genes."""
    fitted = zw.tl.fit_zinbwave(adata, store_weights=False, copy=True, **arguments)
    logged = ad.AnnData(sparse.csr_matrix(adata.X, dtype=np.float32))
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    sc.pp.highly_variable_genes(logged, n_top_genes=min(2000, logged.n_vars))
    masks = {
        "PCA": logged.var["highly_variable"].to_numpy(),
        "PCA, same genes": fitted.varm["zinbwave_loadings"].any(1),
    }
    factors = np.nan_to_num(fitted.obsm["zinbwave_latent_cells"].filter(like="W_").to_numpy())
    return fitted.obsm["X_zinbwave"], {"W": factors} | {
        name: sc.pp.pca(sc.pp.scale(logged.X[:, mask].toarray(), max_value=10), n_comps=10)
        for name, mask in masks.items()
    }


def accuracy(folder: Path) -> None:
    rows = {}
    for name, column in LABELS.items():
        adata = ad.read_h5ad(folder / f"{name}.h5ad")
        ours, peers = embedded(adata)
        rows[name] = {
            key: balanced_accuracy(points, adata.obs[column])
            for key, points in ({"ours": ours} | peers).items()
        }
        print(name, *(f"{key}: {value:.3f};" for key, value in rows[name].items()), flush=True)
    print("means:", pd.DataFrame(rows).mean(axis=1).round(3).to_dict())


def simulated() -> None:
    """Six types and two gradients, in cells whose depth and dropout have nothing to do with them."""
    for name, n_cells, level, dropout, theta in (("UMI", 1500, -1.5, -9, 5), ("dropout", 500, 2.5, -0.3, 2)):
        rng, n_genes = np.random.default_rng(7), 3000
        types, rates = (
            rng.choice(6, n_cells, p=[0.3, 0.25, 0.2, 0.13, 0.08, 0.04]),
            rng.normal(0, 1.3, n_genes),
        )
        markers = rng.normal(0, 0.6, (6, n_genes)) * (rng.random((6, n_genes)) < 0.08)
        gradients = rng.normal(size=(n_cells, 2)) @ rng.normal(0, 0.12, (2, n_genes))
        mu = np.exp(rng.normal(level, 0.5, (n_cells, 1)) + rates + markers[types] + gradients)
        kept = rng.logistic(size=mu.shape) > rng.normal(dropout, 0.8, (n_cells, 1)) - 0.3 * rates
        ours, peers = embedded(ad.AnnData(rng.negative_binomial(theta, theta / (theta + mu)) * kept))
        scores = (
            f"{key}: {balanced_accuracy(points, pd.Series(types)):.3f};"
            for key, points in ({"ours": ours} | peers).items()
        )
        print(f"simulated, {name}", *scores, flush=True)


def mixing(folder: Path) -> None:
    if not (has_harmony := importlib.util.find_spec("harmonypy")):
        print("harmonypy is not installed")
    for name, batch in BATCHES:
        adata = ad.read_h5ad(folder / f"{name}.h5ad")
        ours, peers = embedded(adata, design=f"~ {batch}")
        embeddings = {"ours": ours, "PCA": peers["PCA"]}
        if has_harmony:
            import harmonypy

            found = harmonypy.run_harmony(peers["PCA"].astype(float), adata.obs, batch, verbose=False)
            embeddings["PCA and Harmony"] = np.asarray(found.Z_corr)
        print(
            f"{name}, ~ {batch}: chance is {(adata.obs[batch].value_counts(normalize=True) ** 2).sum():.3f}"
        )
        for key, points in embeddings.items():
            shares = same_batch(points, adata.obs[batch]), balanced_accuracy(points, adata.obs[LABELS[name]])
            print(
                "  {}: neighbours of the same batch {:.3f}, accuracy {:.3f}".format(key, *shares), flush=True
            )


def speed(folder: Path, repeats: int) -> None:
    """The large input is cells of `kang_controls` drawn with replacement, each batch thinning each gene at its own rate."""
    rng, real = np.random.default_rng(0), ad.read_h5ad(folder / "kang_controls.h5ad")
    timed(folder / "pbmc_top1000.h5ad", repeats, "fit_zinbwave")
    with tempfile.TemporaryDirectory() as scratch:
        ad.read_h5ad(folder / "pbmc3k.h5ad")[:400].copy().write_h5ad(path := Path(scratch, "400 cells.h5ad"))
        timed(path, repeats, "choose_n_comps")
        for n_cells, n_batches in ((100_000, 1), (30_000, 5), (30_000, 500)):
            counts = sparse.csr_matrix(real.X, dtype=np.int32)[:, :1000][
                rng.integers(real.n_obs, size=n_cells)
            ]
            batch, kept = rng.integers(n_batches, size=n_cells), rng.uniform(0.5, 1, (n_batches, 1000))
            counts.data = rng.binomial(
                counts.data, kept[batch.repeat(np.diff(counts.indptr)), counts.indices]
            )
            obs = pd.DataFrame({"batch": pd.Categorical(batch)}, np.arange(n_cells).astype(str))
            ad.AnnData(counts, obs).write_h5ad(path := Path(scratch, f"{n_cells} cells in {n_batches}.h5ad"))
            timed(path, repeats, "fit_zinbwave", design="~ batch" if n_batches > 1 else "~ 1")


def zinger_against_r(path: Path) -> None:
    probe = ["Rscript", "-e", "library(zingeR)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        print("R zingeR is not installed")
        return
    adata = ad.read_h5ad(path)
    adata = adata[:, np.linspace(0, adata.n_vars - 1, 1000).astype(int)].copy()
    counts = sparse.csr_array(adata.X).toarray()
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "counts.txt"), counts.T, "%d")
        np.savetxt(Path(folder, "groups.txt"), adata.obs["group"].cat.codes, "g%d")
        subprocess.run(["Rscript", "-e", R_ZINGER], cwd=folder, check=True, capture_output=True)
        theirs = np.loadtxt(Path(folder, "weights.txt")).T[counts == 0]
    zw.tl.fit_zinger(adata, design="~ group")
    ours = adata.layers["zinger_weights"][counts == 0]
    print(
        f"{path.stem}: zingeR's weights of zeros correlate with R's at {np.corrcoef(ours, theirs)[0, 1]:.5f}, "
        f"and differ by {np.abs(ours - theirs).mean():.4f} on average"
    )


def zinger(folder: Path, repeats: int) -> None:
    for name in ("islam", "pbmc_cd4"):
        path = folder / f"{name}.h5ad"
        common = timed(path, repeats, "fit_zinbwave", n_comps=0)
        genewise = timed(path, repeats, "fit_zinbwave", n_comps=0, dispersion="gene")
        own = timed(path, repeats, "fit_zinger")
        print(
            f"  gene-wise dispersions cost {genewise / common:.2f} times a common one, and zingeR {own / common:.1f}"
        )
    zinger_against_r(folder / "islam.h5ad")


def main() -> None:
    parts = {
        "accuracy": lambda: accuracy(options.data),
        "simulated": simulated,
        "mixing": lambda: mixing(options.data),
        "speed": lambda: speed(options.data, options.repeats),
        "zinger": lambda: zinger(options.data, options.repeats),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sc.settings.verbosity = "error"
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()
