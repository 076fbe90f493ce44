"""Seeing what the compiler did: a short table, or one HTML page with everything."""

from fusermlir.report.page import write_report
from fusermlir.report.summary import summarize

__all__ = ["summarize", "write_report"]
