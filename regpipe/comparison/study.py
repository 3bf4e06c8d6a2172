"""The groups that are compared, each subject's means over them, and the tests between methods."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from regpipe.comparison.metrics.definitions import ACCURACY_METRICS, Measure
from regpipe.comparison.results import Results
from regpipe.comparison.wilcoxon import compute_min_sample_size, run_signed_rank_test
from regpipe.data.methods import METHODS
from regpipe.errors import InputError

ALPHA = 0.05
MAX_METHODS = 30
LINEAR_METHODS = [spec.name for spec in METHODS.values() if not spec.is_deformable]


@dataclass(frozen=True)
class PairTest:
    """`p` and Bonferroni's `p_corrected` are NaN if too few subjects differ for the latter to reach `ALPHA`.

    `higher` is the method with significantly higher values, if any.
    """

    first: str
    second: str
    differing: int
    statistic: float = math.nan
    p: float = math.nan
    p_corrected: float = math.nan
    higher: str | None = None


class Scores:
    """One measure, from `values` by group and method, and `subjects` by group.

    Attributes:
        means: By subject and method, over the `group_count` groups that have a value for every method that has any.
        incomplete_count: The groups that are excluded because only some of those methods have a value.
    """

    def __init__(self, measure: Measure, values: pd.DataFrame, subjects: pd.Series) -> None:
        values = values.dropna(axis="columns", how="all").dropna(how="all")
        complete = values.dropna()
        self.measure, self.group_count, self.incomplete_count = measure, len(complete), len(values) - len(complete)
        self.means = complete.groupby(subjects).mean().dropna(axis="columns", how="all")
        self.pair_count = math.comb(len(self.means.columns), 2)
        self.min_subject_count = compute_min_sample_size(ALPHA / max(self.pair_count, 1))
        self.tests = [self._test_pair(*pair) for pair in combinations(self.means, 2)]

    def is_best(self, method: str) -> bool:
        """Whether `method` is significantly better than each other one. Linear methods compete for accuracy only."""
        excluded = set() if self.measure.metric in ACCURACY_METRICS else set(LINEAR_METHODS)
        tests = [test for test in self.tests if method in {test.first, test.second}]
        winners = {test.higher for test in tests if excluded.isdisjoint((test.first, test.second))}
        return {winner and (1 if winner == method else -1) for winner in winners} == {self.measure.direction}

    def _test_pair(self, first: str, second: str) -> PairTest:
        count, positive_sum, negative_sum, p = run_signed_rank_test(
            self.means[first].to_numpy(), self.means[second].to_numpy(), self.min_subject_count
        )
        if math.isnan(p):
            return PairTest(first, second, count)
        corrected = min(1.0, p * self.pair_count)
        higher = None if corrected > ALPHA else first if positive_sum > negative_sum else second
        return PairTest(first, second, count, min(positive_sum, negative_sum), p, corrected, higher)


class Study:
    """A comparison of the `requested_methods`, by default of all.

    Attributes:
        finished_counts, failed_counts: The number of groups, by method.
        compared_methods: Those of `methods` that finished a group. Any other would leave no group in common.
        variants: By method, its variant or the alternatives that were pooled; empty if none is known.
        groups, subjects: Those that every compared method finished.
        values: For each measure in table order, its values by group and method, for all groups and `methods`.
    """

    def __init__(self, results: Results, requested_methods: Sequence[str] = ()) -> None:
        self.results, self.finished_counts = results, Counter(results.finished.get_level_values("method"))
        self.failed_counts = Counter(failure.method for failure in results.failures if failure.group)
        known = sorted({*self.finished_counts, *(failure.method for failure in results.failures)} - {""})
        if unknown := [method for method in requested_methods if method not in known]:
            raise InputError(f"--methods: the results have no {unknown[0]!r}, only {', '.join(known) or 'nothing'}")
        self.methods = methods = list(dict.fromkeys(requested_methods)) or known
        if len(methods) > MAX_METHODS:
            raise InputError(f"{len(methods)} methods are over the limit of {MAX_METHODS}; choose some with --methods")
        self.compared_methods = [method for method in methods if self.finished_counts[method]]
        self.variants = {method: _join_variants(results.variants.get(method, set())) for method in methods}
        method_counts = results.finished[results.finished.isin(methods, "method")].to_frame(False).group.value_counts()
        self.groups = method_counts.index[method_counts == len(self.compared_methods)].sort_values()
        self.subjects = sorted(set(results.subjects[self.groups]))

        tables = {
            key: rows for (key, scan), rows in results.values.items() if not scan and rows.method.isin(methods).any()
        }
        self.values = {
            measure: tables[measure]
            .pivot(index="group", columns="method", values="value")
            .reindex(index=results.subjects.index, columns=methods)
            for measure in sorted(tables, key=Measure.get_sort_key)
        }
        self.scores = [Scores(key, values.loc[self.groups], results.subjects) for key, values in self.values.items()]

    def format_heading(self, method: str) -> str:
        return f"{method} ({self.variants[method]})" if self.variants[method] else method

    @cached_property
    def tumor_changes(self) -> pd.Series:
        """The largest change between consecutive scans in the tumor's percentage of the brain.

        For every group that has both volumes in each scan, compared or not: it describes the cohort, not a method.
        """
        tables = {
            (measure.metric, scan): rows.drop_duplicates("group").set_index("group").value
            for (measure, scan), rows in self.results.values.items()
            if scan and measure.metric in ("tumor_ml", "brain_ml")
        }
        if len({metric for metric, _ in tables}) < 2:
            return pd.Series(dtype=float)
        volumes = pd.concat(tables, names=["metric", "scan"]).unstack("metric").sort_index()
        percentages = 100 * volumes.tumor_ml / volumes.brain_ml
        is_complete = (
            np.isfinite(percentages).groupby("group").sum() == volumes.reset_index().groupby("group").scan.max()
        )
        return percentages.groupby("group").diff().abs().groupby("group").max()[is_complete].dropna()


def _join_variants(variants: set[str]) -> str:
    return " or ".join(sorted(variant or "unspecified" for variant in variants)) if any(variants) else ""
