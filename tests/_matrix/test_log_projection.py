import numpy as np
from scipy import sparse

from zinbwave._matrix.counts import Counts
from zinbwave._matrix.log_projection import project_log_counts


def test_fold_scores_equal_dense_products():
    rng = np.random.default_rng(0)
    dense, scales = rng.negative_binomial(0.5, 0.05, (150, 9)), rng.uniform(0.3, 3, 150)
    genes, loadings = np.array([[5, 0, 2], [7, 3, -1]]), rng.normal(size=(2, 3, 4))
    counts = Counts(sparse.csr_array(dense)).take_genes(np.arange(1, 9))
    values = np.log1p(dense[:, 1:] * scales[:, None])
    expected = [values[:, [5, 0, 2]] @ loadings[0], values[:, [7, 3]] @ loadings[1, :2]]
    np.testing.assert_allclose(project_log_counts(counts, scales, genes, loadings), expected, atol=1e-5)
