"""Write results to files."""

from .._anndata.exports import prepare_exports
from ._write_excel import write_excel

__all__ = ["write_excel"]
prepare_exports(globals())
