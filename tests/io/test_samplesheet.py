from datetime import date

import openpyxl
import pytest

from regpipe.data.cohort import Date
from regpipe.data.options import DateOrder
from regpipe.errors import InputError
from regpipe.io.dates import parse_dates
from regpipe.io.samplesheet import read_cohort

CLEAN = "subject,session,date,flair\n007,pre,2020-01-15,a.nii\n007,m06,2020-06-03,b.nii\nCafé,1,2021-02-04,c.nii\n"
EXPECTED = [
    ("007", "pre", "2020-01-15", "a.nii"),
    ("007", "m06", "2020-06-03", "b.nii"),
    ("Café", "1", "2021-02-04", "c.nii"),
]


@pytest.fixture
def write_file(tmp_path):
    def write_content(text, name="scans.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_content


def read_rows(path, **options):
    records = [record for subject in read_cohort(path, **options)[0] for record in subject.records]
    return [(record.subject, record.session, str(record.date), record.paths["flair"].name) for record in records]


def get_error_message(*arguments, **options):
    with pytest.raises(InputError) as error_info:
        read_cohort(*arguments, **options)
    return str(error_info.value)


def build_samplesheet(*dates):
    return "subject;session;date;flair\n" + "".join(f"p;{n};{text};{n}.nii\n" for n, text in enumerate(dates))


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("subject,session,date,flair", "Subject,SESSION,Date,FLAIR"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "Gliomas, by subject; 2021\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "other columns": CLEAN.replace("flair\n", "flair,notes\n").replace(".nii\n", '.nii,"moved; twice,\nbadly"\n'),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "rows out of order": "\n".join(CLEAN.splitlines()[i] for i in (0, 3, 2, 1)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_samplesheet_variants_are_read_identically(write_file, variant):
    assert read_rows(write_file(VARIANTS[variant])) == EXPECTED


def test_no_break_space_does_not_split_a_subject(write_file):
    rows = read_rows(write_file("subject,session,date,flair\na b,1,0,a.nii\na\u00a0b,2,9,b.nii\n"))
    assert [row[0] for row in rows] == ["a b", "a b"]


def test_workbook_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Subject", "Session", "Date", "Notes on the first worksheet"])
    worksheet = workbook.create_sheet()
    worksheet.append(["Subject", "Session", "Date", "FLAIR"])
    worksheet.append([7, "pre", date(2020, 1, 15), "a.nii"])
    worksheet.append(["007", "m06", "3 Jun 2020", "b.nii"])
    worksheet.append(["Café", 1, date(2021, 2, 4), "c.nii"])
    worksheet["A2"].number_format = "000"
    workbook.save(tmp_path / "scans.xlsx")
    assert read_rows(tmp_path / "scans.xlsx") == EXPECTED


def test_distant_cell_of_a_workbook_allocates_no_others(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["subject", "session", "date", "flair"], *EXPECTED):
        workbook.active.append(row)
    workbook.active["F2"] = workbook.active["XFD1048576"] = "note"
    workbook.active.merged_cells.add("A100:XFD1000000")
    workbook.active["A1048575"] = "late"
    workbook.save(tmp_path / "scans.xlsx")
    lines = get_error_message(tmp_path / "scans.xlsx").splitlines()
    assert {line.split(", ")[1].split(":")[0] for line in lines} == {"row 1048575"}


def test_paths_are_relative_to_the_samplesheet_and_optional_cells_may_be_null(write_file, tmp_path):
    path = write_file("subject,session,date,flair,Tumor Mask,labels,t1\np,1,0,x\\a.nii,/data/m.nii,NA,\n")
    paths = read_cohort(path)[0][0].records[0].paths
    assert {column: str(path) for column, path in paths.items()} == {
        "flair": f"{tmp_path}/x/a.nii",
        "tumor_mask": "/data/m.nii",
    }


def test_samplesheet_without_flair_takes_another_primary_contrast(write_file):
    (subject,), (issue,) = read_cohort(write_file("subject,session,date,flair,t1,t1ce\np,1,0,NA,a,b\np,2,9,,c,d\n"))
    assert [record.primary_column for record in subject.records] == ["t1", "t1"]
    assert issue.message.endswith("has no FLAIR, so T1 is the primary contrast")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flair,t1\np,1,0,a,b\np,2,9,,d\n", "row 3: flair is empty"),
        ("T2-FLAIR,t1\np,1,0,a,b\n", "has no column flair, but a similar one"),
        ("image\np,1,0,a\n", "has no column flair, nor any of t1"),
    ],
)
def test_missing_flair_never_changes_the_contrast_silently(write_file, text, cause):
    assert cause in get_error_message(write_file(f"subject,session,date,{text}"))


def test_misspelled_column_gives_a_warning(write_file):
    _, (issue,) = read_cohort(write_file("subject,session,date,flair,tumour_mask,age\np,1,0,a.nii,m.nii,50\n"))
    assert "'tumour_mask' is ignored; did you mean tumor_mask?" in issue.message


@pytest.mark.parametrize(
    "text",
    [
        *("2021-03-25", "2021/3/25", "20210325", "2021-03-25T23:30:00Z", "25/03/2021", "3/25/2021 9:05 AM"),
        *("25.03.2021", "25 Mar 2021", "25-Mar-21", "March 25, 2021", "25MAR2021"),
    ],
)
def test_date_formats(write_file, text):
    assert read_rows(write_file(build_samplesheet(text)))[0][2] == "2021-03-25"


def test_day_numbers(write_file):
    days = [
        record[2]
        for record in read_rows(
            write_file(build_samplesheet("-30", "0", "120.0", "365,0", "1.400e+03", "2E+03", "\u22129"))
        )
    ]
    assert days == ["-30", "-9", "0", "120", "365", "1400", "2000"]


@pytest.mark.parametrize("text", ["2021-02-30", "2021-03", "20211325", "2021-03-25 25:70", "1,400,5", "soon"])
def test_invalid_date_is_rejected(write_file, text):
    assert f"row 2: date {text!r} is neither" in get_error_message(write_file(build_samplesheet(text)))


def test_day_numbers_may_have_fractions(write_file):
    (subject,), _ = read_cohort(write_file(build_samplesheet("84,94", "-0.5", "0.125", "1.125", "12.5")))
    dates = [record.date for record in subject.records]
    assert [date.number for date in dates] == [-0.5, 0.125, 1.125, 12.5, 84.94]
    assert dates[-1] - dates[0] == 85.44
    assert [parse_dates([str(date)])[0] for date in dates] == dates
    assert parse_dates([0, 1.125]) == [Date(0), Date(1.125)]


@pytest.mark.parametrize("text", ["1,400.5", "1.400,5", "1\u00a0400,5", "1'400.5", "\uff11400.5"])
def test_day_number_may_have_an_unambiguous_thousands_separator(write_file, text):
    assert [row[2] for row in read_rows(write_file(build_samplesheet(text, "2 000")))] == ["1400.5", "2000"]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["0", "1.000"], "write 1.0000 or 1000"),
        (["12.5", "1,400"], "write 1,4000 or 1400"),
        (["03.2021", "09.2021"], "a month and year"),
    ],
)
def test_ambiguous_fraction_is_rejected(write_file, texts, cause):
    assert cause in get_error_message(write_file(build_samplesheet(*texts)))


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("2021-03-25 19:10", "2021-03-25 7:30"),
        ("3/25/2021 1:05 PM", "3/25/2021 9:05 am"),
        ("3/25/2021 12:05 p.m.", "3/25/2021 12:30 AM"),
        ("2021-03-25T10:00:00Z", "2021-03-25T11:00:00+02:00"),
        ("2021-03-25T10:00:00.5", "2021-03-25T10:00:00.25"),
        ("20210325191000", "20210325T073000"),
        ("25.03.2021 19:10 Uhr", "25 Mar 2021, 07:30:00 CET"),
    ],
)
def test_sessions_on_one_date_are_ordered_by_time(write_file, later, earlier):
    rows = read_rows(write_file(build_samplesheet(later, earlier)))
    assert [row[1:3] for row in rows] == [("1", "2021-03-25"), ("0", "2021-03-25")]


@pytest.mark.parametrize(
    "texts",
    [
        ("2021-03-25", "2021-03-25"),
        ("2021-03-25", "2021-03-25 19:10"),
        ("2021-03-25T00:00:00+01:00", "2021-03-25 19:10"),
        ("2021-03-25 19:10", "2021-03-25T19:10:00"),
        ("12", "12.0"),
    ],
)
def test_sessions_in_an_unknown_order_are_rejected(write_file, texts):
    message = get_error_message(write_file(build_samplesheet(*texts)))
    assert "row 3: sessions '0' and '1' of subject 'p' have the same date, so their order is ambiguous" in message


def test_one_row_determines_the_date_order(write_file):
    assert read_rows(write_file(build_samplesheet("03/04/2021", "25/12/2021")))[0][2] == "2021-04-03"
    assert read_rows(write_file(build_samplesheet("03/04/2021", "12/25/2021")))[0][2] == "2021-03-04"
    assert "row 3: date '12/25/2021' has its day and month in a different" in get_error_message(
        write_file(build_samplesheet("25/1/2021", "12/25/2021"))
    )


@pytest.mark.parametrize("text", ["03/04/2021", "03/04/21"])
def test_ambiguous_date_needs_date_order(write_file, text):
    path = write_file(build_samplesheet(text))
    assert "--date_order day-first" in get_error_message(path)
    assert read_rows(path, date_order=DateOrder.DAY_FIRST)[0][2] == "2021-04-03"
    assert read_rows(path, date_order=DateOrder.MONTH_FIRST)[0][2] == "2021-03-04"


def test_date_order_is_inferred_per_file(write_file):
    samplesheet = write_file(build_samplesheet("25/01/2021", "03/04/2021"))
    assert "surgeries.csv, row 2: date '05/06/2021' could be" in get_error_message(
        samplesheet, write_file("subject,date\np,05/06/2021\n", "surgeries.csv")
    )
    month_first = write_file("subject,date\np,05/06/2021\np,12/25/2021\n", "surgeries.csv")
    (subject,), _ = read_cohort(samplesheet, month_first)
    assert (str(subject.records[1].date), str(subject.surgery_dates[0])) == ("2021-04-03", "2021-05-06")
    assert "row 3: date '12/25/2021' is not day-first" in get_error_message(
        samplesheet, month_first, DateOrder.DAY_FIRST
    )


def test_six_digit_date_is_not_a_day_number(write_file):
    assert "row 2: date '210325' could be a day number, or a date" in get_error_message(
        write_file(build_samplesheet("210325"))
    )
    assert read_rows(write_file(build_samplesheet("737874")))[0][2] == "737874"


def test_dates_partly_converted_by_a_spreadsheet_are_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["subject", "session", "date", "flair"], ["p", 1, "25/03/2021", "a"], ["p", 2, date(2021, 3, 4), "b"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "scans.xlsx")
    assert "row 3: date '2021-03-04 00:00:00' may have had its day and month swapped" in get_error_message(
        tmp_path / "scans.xlsx"
    )
    workbook.active.append(["p", 3, date(2021, 7, 20), "c"])
    workbook.save(tmp_path / "scans.xlsx")
    assert len(read_rows(tmp_path / "scans.xlsx")) == 3


def test_parse_dates_accepts_values_of_any_type():
    days = parse_dates(["03/04/2021", "25/12/2021", date(2022, 1, 2)])
    assert list(map(str, days)) == ["2021-04-03", "2021-12-25", "2022-01-02"]
    assert [day.number for day in parse_dates([-30, "412"])] == [-30, 412]
    for texts, cause in ((["03/04/2021"], "could be"), (["0", "2021-03-25"], "both calendar"), (["0", ""], "empty")):
        with pytest.raises(InputError, match=f"^--dates: .*{cause}"):
            parse_dates(texts)


def test_identifiers_that_map_to_one_directory_are_rejected(write_file):
    lines = get_error_message(
        write_file("subject,session,date,flair\np-1,1.5,0,a\np_1,1,0,b\np-1,15,9,c\nsub-p1,1,0,d\n")
    )
    assert [line.split(", ", 1)[1][:44] for line in lines.splitlines()] == [
        "row 3: subject 'p_1' differs from 'p-1' only",
        "row 4: subject 'p-1', session '15' is a dupl",
        "row 5: subject 'sub-p1' differs from 'p-1' o",
    ]


def test_all_errors_are_reported_together_by_file_and_row(write_file):
    samplesheet = write_file(
        "Title\nsubject,session,date,flair\n"
        "a,1,2020-01-01,ok.nii\n"
        "a,1,2020-02-01,ok.nii\n"
        "a,2,,gone.nii\n"
        "a,3,200,ok.nii\n"
        "A,4,2020-05-01,ok.nii\n"
        "=1+1,1,2020-01-01,ok.nii\n"
        'b,"x\ty",2020-01-01,ok.nii\n'
        "b,2,2020-01-01,ok.nii,surplus\n"
    )
    surgeries = write_file("subject,date\na,2020-01-05\n7,2020-01-05\na,4\n", "surgeries.csv")
    lines = get_error_message(
        samplesheet, surgeries, check_file=lambda path: None if path.name == "ok.nii" else "missing"
    ).splitlines()
    expected = [
        f"{samplesheet}, row 4: subject 'a', session '1' is a duplicate of row 3",
        f"{samplesheet}, row 5: date is empty",
        f"{samplesheet}, row 5: flair 'gone.nii': missing",
        f"{samplesheet}, row 6: subject 'a' has both calendar dates and day numbers",
        f"{samplesheet}, row 7: subject 'A' differs from 'a' only in letter case",
        f"{samplesheet}, row 8: subject '=1+1' starts with '='",
        f"{samplesheet}, row 9: session 'x\\ty' contains a line break or an invisible character",
        f"{samplesheet}, row 10: has more cells than the header",
        f"{surgeries}, row 3: subject '7' is unknown",
        f"{surgeries}, row 4: subject 'a' has both calendar dates and day numbers",
    ]
    assert [line[: len(prefix)] for line, prefix in zip(lines, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scans.csv", "", "the file is empty"),
        ("scans.csv", "subject,session,date,flair\n", "has no rows"),
        ("scans.csv", "subject;session;flair\na;1;a.nii\n", "has no column date"),
        ("scans.csv", "subject,session,date,flair,Date\n", "has more than one column date"),
        ("scans.csv", CLEAN.replace("a.nii", '"a.nii'), "has a quote that is not closed"),
        ("scans.csv", CLEAN.encode("cp1252"), "is not UTF-8"),
        ("scans.xlsx", CLEAN, "is damaged"),
    ],
)
def test_unreadable_samplesheet_is_rejected_in_one_line(write_file, name, content, cause):
    path = write_file(content, name)
    (line,) = get_error_message(path, write_file("subject,date\n007,2020-01-01\n", "surgeries.csv")).splitlines()
    assert line.startswith(f"{path}: {cause}")


def test_samplesheet_is_rejected_as_surgeries_table(write_file):
    assert "is the samplesheet" in get_error_message(write_file(CLEAN), write_file(CLEAN))
