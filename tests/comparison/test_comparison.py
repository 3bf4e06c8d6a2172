import csv
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats

from regpipe import InputError
from regpipe.comparison import figures
from regpipe.comparison.compare import write_comparison
from regpipe.comparison.results import MAX_MEASURES, read_results
from regpipe.comparison.study import MAX_METHODS, Study

HEADER = ["subject", "group", "method", "session", "metric", "label", "scan", "value"]


@pytest.fixture(autouse=True)
def disabled_figures(monkeypatch):
    """Figures take most of the time. The test of the command, which runs in a subprocess, still writes them."""
    monkeypatch.setattr("regpipe.comparison.compare.write_figures", lambda *_: [])


def make_row(group, method, value, metric="ssim", label="", scan=""):
    return [group.split("+")[0], group, method, "", metric, label, scan, value]


def write_run(directory, rows, failed=(), header=HEADER):
    directory.mkdir(exist_ok=True)
    tables = {"metrics": [header, *rows], "failed": [["subject", "session", "group", "method", "reason"], *failed]}
    for name, lines in tables.items():
        with (directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)
    return directory


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def compare(tmp_path):
    """A function from rows to the summary, keyed by its first column, and the joined statements."""

    def run_comparison(rows, failed=(), methods=()):
        comparison = write_comparison([write_run(tmp_path / "run", rows, failed)], tmp_path / "out", methods)
        return {line[0]: line[1:] for line in comparison.summary}, " ".join(comparison.statements)

    return run_comparison


def make_ordered_rows(subject_count, methods, metric="ssim"):
    """Each method has higher values than the one before it, in every subject."""
    return [
        make_row(f"{p:03}+a", m, (1 + p) * step, metric) for p in range(subject_count) for step, m in enumerate(methods)
    ]


def test_the_command_agrees_with_scipy_on_subject_means(tmp_path):
    rng, rows, means = np.random.default_rng(0), [], {}
    for method, level in {"affine": 0.5, "ants": 0.51, "solver": 0.7}.items():
        values = [rng.normal(level, 0.05, 1 + subject % 4) for subject in range(12)]
        means[method] = np.array([subject_values.mean() for subject_values in values])
        rows += [
            make_row(f"{p:03}+{g}", method, v, "dice", "GM")
            for p, subject_values in enumerate(values)
            for g, v in enumerate(subject_values)
        ]
    for scan, tumor_ml in ((1, 10), (2, 40), (3, 30)):
        rows += [
            make_row("000+0", "ants", ml, name, "", scan) for name, ml in (("tumor_ml", tumor_ml), ("brain_ml", 1000))
        ]
    command = [
        Path(sys.executable).with_name("regpipe"),
        "compare",
        write_run(tmp_path, rows),
        "--out",
        tmp_path / "out",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)

    assert f"{means['solver'].mean():.3f} ± {means['solver'].std(ddof=1):.3f} *" in process.stdout
    assert "30 groups of 12 patients" in process.stdout
    for line in read_rows(tmp_path / "out" / "per_patient.csv"):
        assert float(line["dice_GM"]) == pytest.approx(means[line["method"]][int(line["subject"])])
    for line in read_rows(tmp_path / "out" / "summary.csv"):
        subject_values = means[line["method"]]
        actual = [float(line[column]) for column in ("mean", "sd", "median", "groups", "patients")]
        assert actual == pytest.approx(
            [subject_values.mean(), subject_values.std(ddof=1), np.median(subject_values), 30, 12]
        )
    tests = read_rows(tmp_path / "out" / "tests.csv")
    for line, (first, second) in zip(tests, combinations(means, 2), strict=True):
        statistic, p = stats.wilcoxon(means[first], means[second])
        actual = [float(line[column]) for column in ("statistic", "p", "p_corrected")]
        assert actual == pytest.approx([statistic, p, min(1, 3 * p)])
    assert [line["higher"] for line in tests] == ["", "solver", "solver"]
    first_group = read_rows(tmp_path / "out" / "per_group.csv")[0]
    assert (first_group["subject"], float(first_group["tumor_change_percent"])) == ("000", 3)
    assert {path.name for path in tmp_path.glob("out/*.png")} == {"accuracy.png", "tumor_change.png"}
    assert np.std(Image.open(tmp_path / "out" / "accuracy.png")) > 10


def test_significance_bars_join_differing_methods_and_names_are_not_parsed_as_mathtext(tmp_path):
    rows = make_ordered_rows(8, ["$\\a$", "b"]) + [
        make_row(line[1], "c", line[-1]) for line in make_ordered_rows(8, "ab")[1::2]
    ]
    study = Study(read_results([write_run(tmp_path, rows)]))
    figure = next(figures._build_figures(study))
    figure.draw_without_rendering()
    bars = [np.round(line.get_xdata()[1:3]).tolist() for line in figure.axes[0].lines if not line.get_clip_on()]
    assert bars == [[0, 1], [0, 2]]
    assert figures.stack_bars([(0, 2), (1, 3), (0, 1), (1, 2), (2, 4)]) == [
        [(0, 1), (1, 2), (2, 4)],
        [(0, 2)],
        [(1, 3)],
    ]


def test_a_failed_group_is_excluded_for_every_method_and_counted(compare, tmp_path):
    rows = [
        make_row("1+a", "ants", 0.5),
        make_row("1+a", "solver", 0.6),
        make_row("1+b", "solver", 0.1),
        make_row("2+a", "ants", 0.9),
    ]
    failed = [["1", "", "1+b", "ants", "=1+1"], ["3", "pre", "", "", "no brain"], ["4", "", "", "", "unaligned"]]
    summary, statements = compare(rows, failed)
    assert summary["SSIM ↑"] == ["1", "0.500", "0.600"]
    assert (summary["Groups finished"], summary["Groups failed"]) == (["", "2", "2"], ["", "1", "0"])
    for fragment in ("leaves out 2 of 3", "ants failed on 1 of 3", "solver was not run on 1", "1 scan and 1 patient"):
        assert fragment in statements
    statuses = [line["status"] for line in read_rows(tmp_path / "out" / "per_group.csv")]
    assert statuses == ["compared", "compared", "failed", "finished", "finished", "not run"]
    assert [line["reason"] for line in read_rows(tmp_path / "out" / "failures.csv")] == [
        "'=1+1",
        "no brain",
        "unaligned",
    ]


def test_a_method_without_results_is_listed_and_the_others_are_compared(compare):
    summary, statements = compare(
        make_ordered_rows(6, "ab"), [[f"{p:03}", "", f"{p:03}+a", "c", "crashed"] for p in range(6)]
    )
    assert summary["SSIM ↑"] == ["6", "0 ± 0", "3.50 ± 1.87 *", "n/a"]
    assert summary["Groups failed"] == ["", "0", "0", "6"]
    assert "c finished no group" in statements


def test_methods_with_no_group_in_common_are_compared_only_once_some_are_chosen(compare):
    rows = [make_row("1+a", "a", 0.5), make_row("1+a", "b", 0.6), make_row("2+a", "c", 0.7)]
    summary, statements = compare(rows)
    assert summary["SSIM ↑"] == ["0", "n/a", "n/a", "n/a"]
    assert "No group was finished by every method" in statements
    assert compare(rows, methods=["b", "a"])[0]["SSIM ↑"] == ["1", "0.600", "0.500"]
    with pytest.raises(InputError, match="no 'd', only a, b, c"):
        compare(rows, methods=["d"])


def test_one_method_gives_its_summary_and_none_gives_a_statement(compare):
    summary, statements = compare([make_row("1+a", "a", 0.2), make_row("1+b", "a", 0.4), make_row("2+a", "a", 0.7)])
    assert summary["SSIM ↑"] == ["2", "0.500 ± 0.283"]
    assert "nothing to test" in statements
    summary, statements = compare([], [["1", "", "1+a", "a", "crashed"]])
    assert summary["Groups failed"] == ["", "1"]
    assert "No registration finished" in statements


def test_an_undefined_value_excludes_its_group_from_that_metric(compare):
    values = {"1+a": (0.2, 0.4), "1+b": (0.9, ""), "2+a": ("", "")}
    rows = [make_row(g, m, v, "dice", "tumor") for g, pair in values.items() for m, v in zip("ab", pair, strict=True)]
    summary, statements = compare(rows + [make_row(group, method, 0.5) for group in values for method in "abc"])
    assert summary["Dice, tumor ↑"] == ["1", "0.200", "0.400", "n/a"]
    assert summary["SSIM ↑"][0] == "2"
    assert "Not measured for c: Dice, tumor." in statements
    assert "some methods in 1 group, and so left out there for all: Dice, tumor." in statements


@pytest.mark.parametrize(
    ("subject_count", "methods", "tested"), [(5, 2, False), (6, 2, True), (8, 5, False), (9, 5, True)]
)
def test_too_few_subjects_for_a_corrected_p_give_a_statement(compare, tmp_path, subject_count, methods, tested):
    summary, statements = compare(make_ordered_rows(subject_count, "abcde"[:methods]))
    assert ("too few patients for a test" not in statements) == summary["SSIM ↑"][-1].endswith("*") == tested
    assert {bool(line["p"]) for line in read_rows(tmp_path / "out" / "tests.csv")} == {tested}


def test_methods_that_differ_in_too_few_subjects_get_no_p(compare, tmp_path):
    _, statements = compare(
        [make_row(f"{p}+a", m, int(p < 2 and m == "b"), "folding_percent") for p in range(20) for m in "ab"]
    )
    (line,) = read_rows(tmp_path / "out" / "tests.csv")
    assert (line["differing"], line["p"], line["note"]) == ("2", "", "too few patients differ: a test needs 6")
    assert "differ in too few patients" in statements


def test_the_star_follows_each_metrics_direction_and_affine_competes_for_accuracy_only(compare):
    metrics = ("ssim", "landmark_error_mm", "jacobian_sd", "mine")
    summary, _ = compare([line for metric in metrics for line in make_ordered_rows(7, ["affine", "b", "c"], metric)])
    stars = {title: [cell.endswith("*") for cell in cells[1:]] for title, cells in summary.items()}
    assert stars["SSIM ↑"] == [False, False, True]
    assert stars["Landmark error (mm) ↓"] == [True, False, False]
    assert stars["Jacobian SD ↓"] == [False, True, False]
    assert not any(stars["mine"])


def test_tumor_change_is_the_largest_change_in_the_fraction_of_the_brain(tmp_path):
    volumes = {"1+a": [(60, 1200), (10, 1000), (30, 1000)], "1+b": [(10, 1000), (20, 1000), ("", 1000)]}
    rows = [
        make_row(group, "a", ml, metric, "", scan)
        for group, scans in volumes.items()
        for scan, pair in enumerate(scans, 1)
        for metric, ml in zip(("tumor_ml", "brain_ml"), pair, strict=True)
    ]
    rows[0][HEADER.index("label")] = "ignored"
    assert Study(read_results([write_run(tmp_path, rows[::-1])])).tumor_changes.to_dict() == {"1+a": 4}


def test_runs_are_joined_a_rerun_resolves_a_failure_and_duplicates_are_rejected(tmp_path):
    first = write_run(tmp_path / "first", [make_row("1+a", "a", 0.5)], [["1", "", "1+a", "b", "crashed"]])
    second = write_run(tmp_path / "second", [make_row("1+a", "b", 0.6)])
    summary = write_comparison([first, second / "metrics.csv"], tmp_path / "out").summary
    assert (summary[1][2:], summary[-1][2:]) == (["0.500", "0.600"], ["0", "0"])
    with pytest.raises(InputError, match=r"third/metrics.csv, row 2: b on group 1\+a is also in .*second"):
        write_comparison(
            [first, second, write_run(tmp_path / "third", [make_row("1+a", "b", 1, "seconds")])], tmp_path / "out"
        )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (make_row("1+a", "a", 0.7), "row 3: ssim of a on group 1.a is listed twice"),
        (make_row("1+a", " a ", 0.7, "SSIM", "NA"), "row 3: ssim of a on group 1.a is listed twice"),
        (make_row("1+b", "a", "high"), "row 3: value 'high' is not a number"),
        (make_row("1+b", "a", "inf"), "row 3: value 'inf' is not a number"),
        (make_row("1+b", "a", "1,647"), "row 3: .* thousands separators"),
        (make_row("1+b", "", 1), "row 3: method is empty"),
        (make_row("1+b", "=cmd()", 1), "row 3: .* formula"),
        (make_row("1+a", "a", 1, "brain_ml", "", 0.5), "row 3: scan '0.5'"),
        (["2", *make_row("1+a", "b", 1)[1:]], "row 3: group 1.a belongs to subject '2'"),
        ([*make_row("1+b", "a", 0), "5"], "row 3: has more cells"),
    ],
)
def test_an_invalid_row_is_reported_and_nothing_is_written(compare, tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        compare([make_row("1+a", "a", 0.5), line])
    assert not (tmp_path / "out").exists()


def test_the_numbers_of_measures_and_methods_are_limited(compare):
    with pytest.raises(InputError, match=f"row {MAX_MEASURES + 2}: is past the limit"):
        compare([make_row("1+a", "a", 0.5, "dice", label) for label in range(MAX_MEASURES + 1)])
    with pytest.raises(InputError, match=f"{MAX_METHODS + 1} methods are over the limit"):
        compare([make_row("1+a", f"m{index}", 0.5) for index in range(MAX_METHODS + 1)])


def test_metrics_may_be_named_like_the_other_columns(compare, tmp_path):
    compare([make_row("1+a", "a", 0.5, "status"), make_row("1+a", "a", 0.25, "subject")])
    assert (tmp_path / "out" / "per_group.csv").read_text().splitlines()[1] == "1,1+a,a,compared,,0.5,0.25"


def test_metrics_and_growth_do_not_import_pandas():
    modules = "regpipe.comparison.metrics.group, regpipe.comparison.metrics.definitions, regpipe.growth.table"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('pandas' in sys.modules)"], check=True)


def test_tables_saved_by_spreadsheets_read_the_same(tmp_path):
    rows = [
        make_row("007+a", "a", -0.25),
        make_row("007+a", "a", 0.5, "dice", "GM"),
        make_row("007+a", "a", 9, "brain_ml", "", 1),
    ]
    (tmp_path / "saved.csv").write_bytes(
        "\ufeffMy cohort;;\r\n\r\nValue;Subject;Group; Method ;Metric;Label;Scan;Note\r\n"
        '\N{MINUS SIGN}0,25;007;007+a;a;ssim;NA\r\n;;;;;;;\r\n"5,0E-01";007;007+a; a ;dice;GM;;"x;y";;\r\n'
        "9;007;007+a;a;brain_ml;;1,0;\r\n".encode()
    )
    workbook = openpyxl.Workbook()
    for line in (HEADER, *rows):
        workbook.active.append(line)
    workbook.save(tmp_path / "saved.xlsx")
    for path in (write_run(tmp_path / "run", rows), tmp_path / "saved.csv", tmp_path / "saved.xlsx"):
        results = read_results([path])
        assert {key: table.to_numpy().tolist() for key, table in results.values.items()} == {
            (("ssim", ""), 0): [["007+a", "a", -0.25]],
            (("dice", "GM"), 0): [["007+a", "a", 0.5]],
            (("brain_ml", ""), 1): [["007+a", "a", 9]],
        }
        assert (results.subjects.to_dict(), list(results.finished)) == ({"007+a": "007"}, [("007+a", "a")])


def test_names_are_escaped_in_markdown_and_latex(compare, tmp_path):
    name = r"a_b|<i>*c*[d](e)&\f{$%#~^}"
    compare([make_row("1+a", name, 0.5)])
    page = MarkdownIt().enable("table").render((tmp_path / "out" / "summary.md").read_text(encoding="utf-8"))
    assert r"<th>a_b|&lt;i&gt;*c*[d](e)&amp;\f{$%#~^}</th>" in page
    assert "<i>" not in page
    latex = (tmp_path / "out" / "summary.tex").read_text(encoding="ascii")
    assert (
        r"Patients & a\_b\textbar{}\textless{}i\textgreater{}{*}c{*}{[}d{]}(e)\&\textbackslash{}f"
        r"\{\$\%\#\textasciitilde{}\textasciicircum{}\} \\"
    ) in latex


def test_an_earlier_comparison_is_replaced_atomically(compare, tmp_path, monkeypatch):
    compare(make_ordered_rows(2, "ab"))
    (tmp_path / "out" / "tumor_change.png").write_text("outdated")
    compare(make_ordered_rows(3, "ab"))
    before = read_files(tmp_path / "out")
    assert "tumor_change.png" not in before

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("regpipe.comparison.compare.write_figures", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        compare(make_ordered_rows(4, "ab"))
    assert read_files(tmp_path / "out") == before


def test_a_user_file_is_not_overwritten(compare, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match=r"summary\.csv: is not an output of this command"):
        compare(make_ordered_rows(2, "ab"))
    assert read_files(tmp_path / "out") == {"summary.csv": b"mine"}


def test_variants_are_shown_in_every_heading_and_change_no_value(tmp_path):
    rows, variants = make_ordered_rows(7, ["ants", "solver", "unet"]), {"ants": "quick", "unet": "refined"}
    plain = write_comparison([write_run(tmp_path / "old", rows)], tmp_path / "plain")
    run = write_run(tmp_path / "new", [[*row, variants.get(row[2], "")] for row in rows], header=[*HEADER, "variant"])
    comparison, headings = write_comparison([run], tmp_path / "out"), ["ants (quick)", "solver", "unet (refined)"]
    assert plain.summary[0][2:] == ["ants", "solver", "unet"]
    assert comparison.summary == [["Metric", "Patients", *headings], *plain.summary[1:]]
    assert " & ".join(headings) in (tmp_path / "out/summary.tex").read_text()
    figure = next(figures._build_figures(Study(read_results([run]))))
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == headings
    for name in ("per_group.csv", "per_patient.csv", "summary.csv"):
        expected = [row | {"variant": variants.get(row["method"], "")} for row in read_rows(tmp_path / "plain" / name)]
        assert read_rows(tmp_path / "out" / name) == expected
    pairs = [(row["first_variant"], row["second_variant"]) for row in read_rows(tmp_path / "out/tests.csv")]
    assert pairs == [("quick", ""), ("quick", "refined"), ("", "refined")]


def test_a_heading_names_all_variants_that_were_pooled(tmp_path):
    rows = [[*make_row(f"{variant}+a", "ants", 0.5), variant] for variant in ("tuned", "quick")]
    runs = [
        write_run(tmp_path / "new", rows, header=[*HEADER, "variant"]),
        write_run(tmp_path / "old", [make_row("p+a", "ants", 0.5)]),
    ]
    assert write_comparison(runs, tmp_path / "out").summary[0][2:] == ["ants (quick or tuned or unspecified)"]
