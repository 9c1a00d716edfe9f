"""Tests whose replicates are donors or samples: of their sums, and of terms that vary within them."""
