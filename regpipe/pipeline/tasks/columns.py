"""The columns of the cohort's tables."""

from regpipe.comparison.metrics.group import Metric
from regpipe.growth.table import GROWTH_COLUMNS

COHORT_METRIC_COLUMNS = ("subject", "group", "method", "session", *Metric._fields, "variant")
COHORT_GROWTH_COLUMNS = ("subject", "interval", *GROWTH_COLUMNS)
