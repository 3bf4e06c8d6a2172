"""The time to write a subject's page and a large cohort's, and to open them in headless Chromium.

python benchmarks/report.py [--case DIRECTORY] [--keep DIRECTORY]
"""

import argparse
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, expect, sync_playwright

import regpipe
from regpipe.core.threads import limit_threads
from regpipe.data.cohort import Date, SessionRecord, Subject
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.quality import Failure, QualityIssue
from regpipe.growth.measure import get_bound_names
from regpipe.growth.table import GROWTH_COLUMNS
from regpipe.pipeline.result import measure_registration
from regpipe.report.provenance import RunProvenance

SUBJECT_COUNT, FAILURE_COUNT = 600, 30_000
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
ON_PAINT = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"


def time_subject_page(case: Path, path: Path) -> None:
    flair, brain, tumor = (sorted(case.glob(f"t*_{kind}.nii.gz")) for kind in ("flair", "brain", "tumor"))
    result = regpipe.register(flair, brain_masks=brain, tumor_masks=tumor)
    section = measure_registration(result)
    wall, cpu = time.perf_counter(), time.process_time()
    from regpipe.report.subject import write_subject_page  # the import counts toward the time

    write_subject_page(path, case.name, [section])
    print(f"{path.name}: written in {time.perf_counter() - wall:.2f} s, {time.process_time() - cpu:.2f} CPU s")


def simulate_growth_rows(rng: random.Random, subject: str, interval: str) -> Iterator[dict[str, str]]:
    """Four rows of growth.csv, with linear growth."""
    first_ml, flags = rng.uniform(5, 60), "mask_source" if rng.random() < 0.1 else ""
    rates = {"expansion_ml": rng.gauss(2, 2), "net_infiltration_ml": rng.gauss(3, 2), "midline_shift_mm": rng.gauss()}
    for number, days in enumerate(sorted(rng.sample(range(60, 700), 4)), 1):
        figures = {name: rate * days / 200 for name, rate in rates.items()}
        for name in rates:
            figures |= zip(get_bound_names(name), (figures[name] - 1.5, figures[name] + 1.5), strict=True)
        change_ml = figures["expansion_ml"] + figures["net_infiltration_ml"]
        figures |= {"first_tumor_ml": first_ml, "tumor_ml": first_ml + change_ml, "change_ml": change_ml, "days": days}
        names = {"subject": subject, "interval": interval, "first_session": "v00", "later_session": f"v{number:02}"}
        cells = {name: f"{value:.3f}" for name, value in figures.items()}
        yield dict.fromkeys(GROWTH_COLUMNS, "") | names | cells | {"flags": flags}


def time_cohort_page(path: Path) -> None:
    """Synthetic subjects with 4 to 20 sessions and 1 to 3 surgeries."""
    from regpipe.report.cohort import CohortReport, write_cohort_page

    rng, subjects, excluded, rows = random.Random(0), [], {}, []
    for name in map("p{:03}".format, range(SUBJECT_COUNT)):
        days = sorted(rng.sample(range(734_000, 737_000), rng.randint(4, 20)))
        surgery_days = sorted(rng.sample(range(days[0], days[-1]), rng.randint(1, 3)))
        subjects.append(subject := Subject(name, surgery_dates=[Date(day, True) for day in surgery_days]))
        for index, day in enumerate(days):
            subject.records.append(record := SessionRecord(name, Date(day, True), f"v{index:02}"))
            if any(0 <= day - surgery_day <= 90 for surgery_day in surgery_days):
                excluded[record] = "within 90 days of a surgery"
            if rng.random() < 0.02:
                message = "the template does not fit the brain mask"
                subject.issues.append(QualityIssue("template", message, session=record.session))
        rows += [row for day in surgery_days for row in simulate_growth_rows(rng, name, f"after{day}")]
    failures = [
        Failure(rng.choice(subjects).identifier, "", f"group{number}", "ants", f"ended with status {number % 5000}")
        for number in range(FAILURE_COUNT)
    ]
    provenance = RunProvenance(regpipe.__version__, GroupingRules(), {"solver": {}})
    pages, start = {row["subject"]: f"{row['subject']}.html" for row in rows}, time.process_time()
    write_cohort_page(path, CohortReport(subjects, provenance, excluded, rows, pages, failures))
    print(f"{path.name}: written in {time.process_time() - start:.2f} CPU s")


def time_page_loads(paths: list[Path]) -> None:
    """From the start of navigation to the first frame after loading, in a new tab: the median of five."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for path in paths:
            wall, cpu = map(statistics.median, zip(*(measure_page_load(browser, path) for _ in range(5)), strict=True))
            print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB, opens in {wall:.2f} s, {cpu:.2f} CPU s of its tab")


def measure_page_load(browser: Browser, path: Path) -> tuple[float, float]:
    with browser.new_page() as page:
        page.goto(path.resolve().as_uri())
        expect(page.locator("[aria-busy=true]")).to_have_count(0, timeout=60_000)
        wall = page.evaluate(ON_PAINT) / 1000
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        metrics = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
        return wall, metrics["ProcessTime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", type=Path, help="a simulated case, for the subject's page")
    parser.add_argument("--keep", type=Path, help="a directory in which the pages are kept")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, limit_threads(None):
        subject, cohort = ((options.keep or Path(scratch)) / name for name in ("subject.html", "cohort.html"))
        if options.case:
            time_subject_page(options.case, subject)
        time_cohort_page(cohort)
        time_page_loads([subject, cohort] if options.case else [cohort])


if __name__ == "__main__":
    main()
