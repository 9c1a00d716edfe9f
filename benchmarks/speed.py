"""Time zinbwave beside its peers, on the same cores.

    python benchmarks/speed.py DATA_FOLDER [--cores 1] [--rerun-peers] [--only islam]

Each of our runs is a fresh process, so JAX's compiling is counted; numba's cache is used. Imports and reading the file are
not, for us or for the peers. These take up to a quarter of an hour each, so their times are kept
in peer_times.json by machine, and reused unless --rerun-peers is given.
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import scanpy as sc
from anndata import AnnData, read_h5ad
from scipy.io import mmwrite

import zinbwave as zw

HERE = Path(__file__).parent
KEPT_TIMES = HERE / "peer_times.json"


@dataclass(frozen=True)
class Job:
    """A fit and perhaps a test, with the peers of each."""

    dataset: str
    test: dict | None
    fit_peers: tuple[str, ...] = ()
    test_peers: tuple[str, ...] = ()
    fit: dict = field(default_factory=lambda: {"n_comps": 0})
    groupby: str = "group"
    covariates: tuple[str, ...] = ()


def published(method: str, **others: object) -> dict:
    return {"method": method, "calibrate": False, **others}


JOBS = {
    "islam, edgeR": Job("islam", published("edger"), ("zinbwave",), ("edger",)),
    "pbmc_cd4, edgeR": Job("pbmc_cd4", published("edger"), ("zinbwave",), ("edger",)),
    "pbmc_cd4, default": Job("pbmc_cd4", {}, (), ("glmgampoi",)),
    "pbmc_top1000, embedding": Job("pbmc_top1000", None, ("newwave", "zinbwave_k10"), fit={"n_comps": 10}),
}
for name, columns in {"": (), ", continuous": ("x", "y"), ", 30 columns": ("plate",)}.items():
    JOBS[f"islam, DESeq2{name}"] = Job("islam", published("deseq2"), (), ("deseq2",), covariates=columns)
    JOBS[f"pbmc_cd4, voom{name}"] = Job("pbmc_cd4", published("voom"), (), ("voom",), covariates=columns)
    JOBS[f"pbmc_cd4, unweighted DESeq2{name}"] = Job(
        "pbmc_cd4", published("deseq2", weights=None, test="wald"), (), ("pydeseq2",), covariates=columns
    )


def read(folder: Path, job: Job) -> AnnData:
    """The data, with made-up covariates: 29 plates, and two continuous ones."""
    adata, rng = read_h5ad(folder / f"{job.dataset}.h5ad"), np.random.default_rng(0)
    adata.obs["plate"] = [f"p{index % 29}" for index in range(adata.n_obs)]
    adata.obs[["x", "y"]] = rng.normal(size=(adata.n_obs, 2))
    return adata


def run_ours(folder: Path, job: Job) -> None:
    adata, tools = read(folder, job), zw.tl
    sc.settings.verbosity = "error"
    start = time.perf_counter()
    if (job.test or {}).get("weights", "auto") is not None:
        tools.fit_zinbwave(adata, **job.fit)
    fitted = time.perf_counter()
    if job.test is not None:
        tools.rank_genes_weighted(adata, job.groupby, covariates=job.covariates, **job.test)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([fitted - start, time.perf_counter() - fitted, peak]))


def run_peer(folder: Path, job: Job, peer: str, cores: int, python: str) -> float | None:
    """Seconds, or None if the peer is not installed. With many groups: the first against the rest, times their number."""
    command = [python, HERE / "peer_pydeseq2.py"] if peer == "pydeseq2" else ["Rscript", HERE / "peers.R"]
    if not shutil.which(command[0]):
        return None
    adata = read(folder, job)
    adata = adata[adata.obs[job.groupby].notna()].copy()
    adata = adata[:, adata.X.getnnz(axis=0) > 0].copy()
    labels = adata.obs[job.groupby].astype("category").cat
    cells = adata.obs[list(job.covariates)].assign(group=np.where(labels.codes == 0, "first", "other"))
    with tempfile.TemporaryDirectory() as scratch:
        mmwrite(f"{scratch}/counts.mtx", adata.X.T)
        cells.to_csv(f"{scratch}/cells.csv", index=False)
        if peer in ("edger", "deseq2", "voom"):
            zw.tl.fit_zinbwave(adata, n_comps=0)
            adata.layers["zinb_weights"].tofile(f"{scratch}/weights.f32")
        formula = "~" + "+".join(cells.columns)
        done = subprocess.run([*command, peer, scratch, str(cores), formula], capture_output=True, text=True)
    if re.search("there is no package called|No module named", done.stderr):
        return None
    if done.returncode:
        raise RuntimeError(done.stderr)
    one_of_many = peer in job.test_peers and len(labels.categories) > 2
    return float(done.stdout.split()[-1]) * (len(labels.categories) if one_of_many else 1)


def peer_seconds(options: argparse.Namespace, machine: str, job: Job, peer: str) -> float | None:
    name = " ".join([job.dataset, peer, *job.covariates])
    if options.rerun_peers or name not in json.loads(KEPT_TIMES.read_text()).get(machine, {}):
        if (measured := run_peer(options.folder, job, peer, options.cores, options.peer_python)) is None:
            return None
        kept = json.loads(KEPT_TIMES.read_text())
        kept.setdefault(machine, {})[name] = round(measured, 2)
        KEPT_TIMES.write_text(json.dumps(kept, indent=2, sort_keys=True) + "\n")
    return json.loads(KEPT_TIMES.read_text())[machine][name]


def describe_machine(cores: int) -> str:
    return f"{re.search(r'model name.*: (.*)', Path('/proc/cpuinfo').read_text())[1]}, {cores} core(s)"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rerun-peers", action="store_true")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has PyDESeq2")
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return run_ours(options.folder, JOBS[options.child])

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    print(machine := describe_machine(options.cores))
    for name, job in JOBS.items():
        if not re.search(options.only, name):
            continue
        command = [sys.executable, __file__, options.folder, "--child", name]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(options.repeats)]
        *ours, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: fit {ours[0]:.2f} s, test {ours[1]:.2f} s, peak {peak:.2f} GiB", flush=True)
        theirs = {}
        for step, seconds, peers in zip(("fit", "test"), ours, (job.fit_peers, job.test_peers), strict=True):
            for peer in peers:
                if (measured := peer_seconds(options, machine, job, peer)) is None:
                    print(f"  {peer} is not installed")
                    continue
                theirs[step] = measured
                print(f"  {step}: {peer} {measured:.1f} s, {measured / seconds:.1f} times ours", flush=True)
        if len(theirs) == 2:
            print(f"  together: {sum(theirs.values()) / sum(ours):.1f} times ours")


if __name__ == "__main__":
    main()
