"""The sentences below the summary table: the groups used, the failures and the tests."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from regpipe.comparison.metrics.definitions import STSR_REMARK
from regpipe.comparison.study import ALPHA, LINEAR_METHODS, Scores, Study

_MAX_LISTED_MEASURES = 6


def build_statements(study: Study) -> list[str]:
    remarks = [STSR_REMARK for scores in study.scores if scores.group_count and scores.measure == ("stsr", "")]
    sample = [*_describe_groups(study), *_describe_failures(study), *_describe_missing_values(study)]
    return [*sample, *_describe_tests(study), *remarks, *_describe_tumor_changes(study)]


def _describe_groups(study: Study) -> Iterator[str]:
    methods, used_count, total_count = study.compared_methods, len(study.groups), len(study.results.subjects)
    sample = f"{_format_count(used_count, 'group')} of {_format_count(len(study.subjects), 'patient')}"
    if not methods:
        yield "No registration finished, so there is nothing to compare."
    elif not used_count:
        yield "No group was finished by every method, so nothing is compared. Choose fewer with --methods."
    elif len(methods) == 1:
        yield f"{study.format_heading(methods[0])} is summarised on {sample}. With one method there is nothing to test."
    else:
        yield f"{len(methods)} methods are compared on the {sample} that all of them finished."
    if 0 < used_count < total_count:
        yield f"That leaves out {total_count - used_count:,} of {total_count:,} groups, which may be the harder ones."
    if used_count:
        yield "Values are the mean \N{PLUS-MINUS SIGN} SD over patients, each first averaged over their groups."


def _describe_failures(study: Study) -> Iterator[str]:
    total_count = len(study.results.subjects)
    for method in study.methods:
        finished_count, failed_count = study.finished_counts[method], study.failed_counts[method]
        counts = {"failed on": failed_count, "was not run on": total_count - finished_count - failed_count}
        if outcomes := " and ".join(f"{verb} {count:,}" for verb, count in counts.items() if count):
            yield f"{method} {outcomes} of {_format_count(total_count, 'group')}."
        if not finished_count:
            yield f"{method} finished no group, so it is left out of the comparison."
    other_failures = {(f.subject, f.session) for f in study.results.failures if f.subject and not f.method}
    if counts := Counter("scan" if session else "patient" for _, session in other_failures):
        affected = " and ".join(_format_count(counts[noun], noun) for noun in ("scan", "patient") if counts[noun])
        yield f"Steps other than the methods, such as preprocessing, failed for {affected}."


def _describe_missing_values(study: Study) -> Iterator[str]:
    by_cause: defaultdict[str, list[Scores]] = defaultdict(list)
    for scores in study.scores:
        if scores.group_count and (absent := [name for name in study.compared_methods if name not in scores.means]):
            by_cause[f"Not measured for {', '.join(absent)}"].append(scores)
        if scores.incomplete_count:
            groups = _format_count(scores.incomplete_count, "group")
            by_cause[f"Undefined for some methods in {groups}, and so left out there for all"].append(scores)
    for cause, affected in by_cause.items():
        yield f"{cause}: {_format_measures(affected)}."


def _describe_tests(study: Study) -> Iterator[str]:
    paired = [scores for scores in study.scores if scores.pair_count]
    if not paired:
        return
    too_small = [scores for scores in paired if len(scores.means) < scores.min_subject_count]
    largest = max(paired, key=lambda scores: (scores.pair_count, len(scores.means)))
    if too_small == paired:
        yield (
            f"There are too few patients for a test: with {_format_count(largest.pair_count, 'pair')} of methods, "
            f"a corrected p of {ALPHA} needs {largest.min_subject_count} patients, not {len(largest.means)}."
        )
        return
    yield (
        "Each pair of methods is tested on the patients' means by a two-sided Wilcoxon signed-rank test, with "
        f"Bonferroni correction for the pairs within each metric (up to {largest.pair_count})."
    )
    remark = "".join(f"; {name} counts for accuracy only" for name in LINEAR_METHODS if name in study.compared_methods)
    yield f"* marks a method that is better than each of the others at a corrected p of {ALPHA} or less{remark}."
    if too_small:
        yield f"Too few patients for a test: {_format_measures(too_small)}."
    if untested := [s for s in paired if s not in too_small and any(math.isnan(test.p) for test in s.tests)]:
        yield f"Some methods differ in too few patients, or in none, for a test: {_format_measures(untested)}."


def _describe_tumor_changes(study: Study) -> Iterator[str]:
    total, shown = len(study.results.subjects), len(study.tumor_changes)
    if study.compared_methods and not shown:
        yield "No group has a tumor volume for every scan, so there is no histogram of tumor change."
    elif 0 < shown < total:
        yield f"Tumor change is shown for the {shown:,} of {total:,} groups that have a tumor volume for every scan."


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_measures(affected: Iterable[Scores]) -> str:
    names = [scores.measure.name for scores in affected]
    unlisted_count = len(names) - _MAX_LISTED_MEASURES
    return "; ".join(names[:_MAX_LISTED_MEASURES]) + (f" and {unlisted_count} more" if unlisted_count > 0 else "")
