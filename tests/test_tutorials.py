"""Each notebook runs in this process, where compiled kernels are shared, and is held to what its text claims."""

import json

import matplotlib.pyplot as plt
import pytest
from helpers import ROOT

import zinbwave as zw

pytestmark = pytest.mark.filterwarnings("error::UserWarning:notebook")


def cells(name):
    return json.loads((ROOT / "tutorials" / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a notebook's variables, once it has drawn its plots."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())

    def run(name, n_plots):
        variables = {"__name__": "notebook"}
        for cell in cells(name):
            if cell["cell_type"] == "code":
                assert not cell["outputs"], "notebooks are stored without outputs"
                exec(compile("".join(cell["source"]), f"{name}, cell {cell['id']}", "exec"), variables)
        assert len(plt.get_fignums()) == n_plots
        assert not list(tmp_path.iterdir())
        return variables

    yield run
    zw.settings.max_memory = None


def test_markers(run):
    result = run("markers", 4)
    assert {"CD79B", "MS4A1"} <= set(result["markers"]["names"].head(8))
    assert "MS4A1" in set(result["specific"]["names"])
    assert zw.get.check_clusters(result["adata"])["distinct"].mean() > 0.8


def test_screen(run):
    result = run("screen", 1)
    true = {(f"guide{index}", f"gene{index}") for index in range(10)}
    assert true <= set(zip(result["hits"]["group"], result["hits"]["names"], strict=True))
    assert len(result["hits"]) <= 12
    assert (result["listed"]["pvals_adj"] < 0.01).to_list() == [True] * 5 + [False] * 5


def test_full_length(run):
    result = run("full-length", 4)
    assert result["n_true"] >= max(45, 0.9 * len(result["found"]))
    levels = result["levels"]
    assert levels["default"] == pytest.approx(0.05, abs=0.015)
    assert levels["plain edgeR"] < 0.04 < 0.08 < levels["weighted voom"]


def test_need_weights(run):
    result = run("need-weights", 3)
    assert zw.get.weights_verdict(result["umis"]).verdict == "weights are not needed"
    assert result["umis"].var["count_model"].isin(["P", "NB"]).mean() > 0.95
    assert zw.get.weights_verdict(result["reads"]).verdict == "weights help"
    assert result["calls"]["model"].isin(["ZIP", "ZINB"]).mean() > 0.5


def test_donors(run):
    with pytest.warns(UserWarning, match="skipped in 'CD56. NK' of"):
        result = run("donors", 7)
    true_counts, false_counts = result["discoveries"].loc["true"], result["discoveries"].loc["false"]
    assert true_counts["lfsr"] > true_counts["pvals_adj"] >= 50
    assert (false_counts <= 0.1 * true_counts).all()
    assert result["sharing"]["Dendritic"].drop("Dendritic").idxmax() == "CD14+ Monocyte"
    assert result["abundance"].query("pvals_adj <= 0.05")["names"].to_list() == ["CD56+ NK"]
    assert result["workbook_size"] > 100_000


def test_comparing(run):
    scores = run("comparing", 2)["scores"].set_index("method")
    weighted, plain = scores.loc[["default", "weighted edgeR"]], scores.loc[["plain edgeR", "t-test"]]
    assert weighted["tpr"].min() > max(0.6, 2 * plain["tpr"].max())
    assert weighted["fdp"].max() < 0.1


def test_large_data(run, capsys):
    result = run("large-data", 1)
    assert "dask.array" in capsys.readouterr().out
    assert result["scores"]["tpr"].item() > 0.9
    assert result["scores"]["fdp"].item() < 0.2
