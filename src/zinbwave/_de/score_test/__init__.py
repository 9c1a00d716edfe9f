"""The default test, which calibrates every engine: null model, scores, sums by group, tails."""
