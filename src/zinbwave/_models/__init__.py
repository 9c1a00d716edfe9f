"""The statistical models, on plain arrays."""
