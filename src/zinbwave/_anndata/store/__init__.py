"""The stored format: how each kind of result is written, and opened again."""
