"""Writes edger_quasi.csv.gz: edgeR 5's robust quasi-likelihood tests of the kept counts, by edgepython 0.5."""

from itertools import product
from pathlib import Path

import edgepython as ep
import pandas as pd
from formulaic import model_matrix

HERE = Path(__file__).parent
QUESTIONS = {"group[T.c]": "~ batch + group", "group": "~ batch + group", "age": "~ batch + age"}

counts, cells, weights = (
    pd.read_csv(HERE / f"edger_{name}.csv.gz") for name in ("counts", "cells", "weights")
)
tables = []
for (contrast, formula), weighted in product(QUESTIONS.items(), (False, True)):
    design = model_matrix(formula, cells)
    data = ep.calc_norm_factors(ep.make_dgelist(counts.to_numpy(float).T))
    fit = ep.glm_ql_fit(
        data, design.to_numpy(float), weights=weights.to_numpy().T if weighted else None, robust=True
    )
    table = ep.glm_ql_ftest(fit, [index for index, name in enumerate(design) if name.startswith(contrast)])[
        "table"
    ]
    columns = {"pvals": table["PValue"], "logfoldchanges": table.iloc[:, 0]}
    tables.append(pd.DataFrame(columns).assign(design=formula, contrast=contrast, weighted=weighted))
pd.concat(tables).to_csv(HERE / "edger_quasi.csv.gz", index=False, float_format="%.6g")
