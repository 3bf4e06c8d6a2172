"""The comparison's CSV files, which hold plain numbers for further analysis."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from regpipe.comparison.study import Study
from regpipe.data.quality import FAILURE_COLUMNS

TABLE_NAMES = ("per_group.csv", "per_patient.csv", "summary.csv", "tests.csv", "failures.csv")
_SUMMARY_COLUMNS = "metric label method groups_finished groups_failed groups patients mean sd q1 median q3"
_TEST_COLUMNS = "metric label first second patients differing mean_difference pairs statistic p p_corrected higher note"


def write_tables(study: Study, directory: Path) -> None:
    means = [scores.means.reindex(index=study.subjects, columns=study.compared_methods) for scores in study.scores]
    per_subject = pd.MultiIndex.from_product([study.subjects, study.compared_methods], names=["subject", "method"])
    failures = pd.DataFrame(map(vars, study.results.failures), columns=FAILURE_COLUMNS, dtype=str)
    failures["reason"] = failures.reason.str.replace(r"^(?=[=@+-])", "'", regex=True)  # must not become a formula
    tables = [
        _append_measures(_build_status_table(study), study, list(study.values.values())),
        _round_floats(_append_measures(per_subject.to_frame(index=False), study, means)),
        _round_floats(pd.DataFrame(_build_summary_rows(study), columns=_SUMMARY_COLUMNS.split())),
        _round_floats(pd.DataFrame(_build_test_rows(study), columns=_TEST_COLUMNS.split())),
        failures[failures.method.isin(["", *study.methods])],
    ]
    for name, table in zip(TABLE_NAMES, tables, strict=True):
        _append_variants(table, study).to_csv(directory / name, index=False, lineterminator="\n")


def _append_variants(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Add a last column for each column of methods, unless no method has a variant."""
    names = {"method": "variant"} if "method" in table else {"first": "first_variant", "second": "second_variant"}
    columns = [table[column].map(study.variants).rename(name) for column, name in names.items()]
    return pd.concat([table, *columns], axis="columns") if any(study.variants.values()) else table


def _build_status_table(study: Study) -> pd.DataFrame:
    results = study.results
    keys = pd.MultiIndex.from_product([results.subjects.index, study.methods], names=["group", "method"])
    table, is_finished = keys.to_frame(index=False), keys.isin(results.finished)
    is_failed = keys.isin([(failure.group, failure.method) for failure in results.failures])
    conditions = [is_finished & table.group.isin(study.groups), is_finished, is_failed]
    table["status"] = np.select(conditions, ["compared", "finished", "failed"], "not run")
    table.insert(0, "subject", table.group.map(results.subjects))
    return table.assign(tumor_change_percent=table.group.map(_round_floats(study.tumor_changes)))


def _append_measures(table: pd.DataFrame, study: Study, values: list[pd.DataFrame]) -> pd.DataFrame:
    """Add a column for each measure's `values`, whose cells are in the order of `table`'s rows."""
    pairs = zip(study.values, values, strict=True)
    return pd.concat([table, *(pd.Series(np.ravel(cells), name=key.column) for key, cells in pairs)], axis="columns")


def _build_summary_rows(study: Study) -> Iterator[list[object]]:
    for scores in study.scores:
        means = scores.means.reindex(columns=study.methods)
        statistics = np.vstack([means.mean(), means.std(), means.quantile([0.25, 0.5, 0.75])]).T
        for method, numbers in zip(study.methods, statistics, strict=True):
            counts = (scores.group_count, len(means)) if method in scores.means else (0, 0)
            yield [
                *scores.measure,
                method,
                study.finished_counts[method],
                study.failed_counts[method],
                *counts,
                *numbers,
            ]


def _build_test_rows(study: Study) -> Iterator[list[object]]:
    for scores in study.scores:
        means, min_count = scores.means, scores.min_subject_count
        note = f"too few patients{' differ' * (len(means) >= min_count)}: a test needs {min_count}"
        for test in scores.tests:
            sample = len(means), test.differing, (means[test.first] - means[test.second]).mean(), scores.pair_count
            outcome = test.statistic, test.p, test.p_corrected, test.higher, note if math.isnan(test.p) else None
            yield [*scores.measure, test.first, test.second, *sample, *outcome]


def _round_floats[T: (pd.DataFrame, pd.Series)](table: T) -> T:
    return table.map(lambda value: float(f"{value:.12g}") if isinstance(value, float) else value)
