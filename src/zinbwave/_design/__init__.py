"""Formulas, groups, contrasts and samples, turned into codes and small matrices."""
