"""From an AnnData to checked arrays and records."""
