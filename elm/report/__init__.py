"""Self-contained HTML reports with SVG charts, for runs, sweeps and pipelines."""

from elm.report.pipeline import write_pipeline_report
from elm.report.runs import latest_metrics, read_curves, read_metrics, write_run_report, write_sweep_report

__all__ = [
    "latest_metrics",
    "read_curves",
    "read_metrics",
    "write_pipeline_report",
    "write_run_report",
    "write_sweep_report",
]
