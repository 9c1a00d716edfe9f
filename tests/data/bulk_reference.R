# Keep DESeq2's, limma's and edgeR's quasi-likelihood results on the counts of edger_reference.R. Run in this folder:
#   Rscript bulk_reference.R
# The committed file is from DESeq2 1.38.3, limma 3.54.1 and edgeR 3.40.2.
suppressMessages(library(DESeq2))
cells <- read.csv("edger_cells.csv.gz", stringsAsFactors = TRUE)
counts <- t(read.csv("edger_counts.csv.gz"))
fractional <- t(read.csv("edger_weights.csv.gz"))
weights <- list(none = NULL, fractional = fractional)
# A formula and the coefficients to test.
questions <- list(
  coefficient = list(~ batch + group, "groupc"),
  term = list(~ batch + group, c("groupb", "groupc")),
  slope = list(~ batch + age, "age"),
  interaction = list(~ batch * group, c("batchy:groupb", "batchy:groupc"))
)

results <- NULL
for (weighting in names(weights)) {
  for (question in names(questions)) {
    design <- model.matrix(questions[[question]][[1]], cells)
    tested <- questions[[question]][[2]]
    reduced <- design[, !colnames(design) %in% tested]
    own <- weights[[weighting]]
    residual_df <- rowSums(if (is.null(own)) counts >= 0 else own) - ncol(design)

    data <- edgeR::calcNormFactors(edgeR::DGEList(counts))
    logs <- limma::voom(data, design, weights = own)
    logs$weights <- logs$weights * if (is.null(own)) 1 else own
    linear <- limma::lmFit(logs, design)
    linear$df.residual <- residual_df
    linear <- limma::eBayes(linear)
    # limma's own F takes the coefficients' correlations from the unweighted design. This one is exact.
    explained <- limma::lmFit(logs, reduced)$sigma^2 * (nrow(design) - ncol(reduced)) -
      linear$sigma^2 * (nrow(design) - ncol(design))
    voom <- pf(explained / length(tested) / linear$s2.post, length(tested), linear$df.total, lower.tail = FALSE)

    data$weights <- own
    data <- edgeR::estimateDisp(data, design)
    lrt <- edgeR::glmLRT(edgeR::glmFit(data, design), tested)$table

    set <- DESeqDataSetFromMatrix(unname(counts), cells, design)
    if (!is.null(own)) assay(set, "weights") <- unname(own)
    set <- DESeq(set, "LRT", reduced = reduced, sfType = "poscounts", minmu = 1e-6, minReplicatesForReplace = Inf, quiet = TRUE)
    deseq2 <- results(set, name = make.names(tested[1]), cooksCutoff = FALSE)

    values <- data.frame(
      voom = voom, lrt = lrt$PValue, deseq2 = deseq2$pvalue,
      dispersion = dispersions(set), logfoldchanges = deseq2$log2FoldChange, lfc_se = deseq2$lfcSE
    )
    results <- rbind(results, cbind(weighting, question, signif(values, 4)))
  }
}
write.csv(results, gzfile("edger_bulk.csv.gz"), row.names = FALSE)
write.csv(data.frame(poscounts = signif(sizeFactors(set), 8)), gzfile("edger_poscounts.csv.gz"), row.names = FALSE)
