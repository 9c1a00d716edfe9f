"""edgeR, DESeq2 and limma-voom as published, with observation weights."""
