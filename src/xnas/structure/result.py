"""What `shrink` and `grow` return."""

from dataclasses import dataclass

from torch import nn

from xnas.report.data import Report


@dataclass
class Result:
    model: nn.Module
    report: Report
