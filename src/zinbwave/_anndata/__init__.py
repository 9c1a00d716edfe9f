"""The only private code that sees an AnnData."""
