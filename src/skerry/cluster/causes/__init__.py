"""Why jobs fail: the one table of causes, behind `init()`, `run`, `doctor` and `explain`."""

from skerry.cluster.causes.findings import Finding, Severity, Symptom
from skerry.cluster.causes.scan import LogScan, explain_text
from skerry.cluster.causes.table import CAUSES, finding

__all__ = ["CAUSES", "Finding", "LogScan", "Severity", "Symptom", "explain_text", "finding"]
