"""Self-contained HTML reports, made from the files that a run or a sweep leaves."""

from elm.report.pages import write_run_report, write_sweep_report

__all__ = ["write_run_report", "write_sweep_report"]
