"""The comparison's table and the references compile, with no package."""

import shutil
import subprocess

from requirements import report_unavailable

from regpipe.comparison.compare import write_comparison
from regpipe.io.tables import write_table
from regpipe.report.references import REFERENCES, format_bibtex

DOCUMENT = r"""\documentclass{article}
\begin{document}
\input{comparison/summary} \nocite{*} \bibliographystyle{unsrt} \bibliography{references}
\end{document}
"""


def test_the_summary_and_all_references_compile(tmp_path):
    if not all(map(shutil.which, ("pdflatex", "bibtex", "pdftotext"))):
        report_unavailable("pdflatex, bibtex or pdftotext is not on the PATH")
    rows = [
        (f"p{number}", f"g{number}", method, "", metric, label, "", offset + number / 100)
        for number in range(8)
        for method, offset in (("solver", 0.7), (r"[a_b] 5% & \end{table}", 0.5))
        for metric, label in (("dice", "lésion #1 ~^<$>"), ("centrality_mm2", ""))
    ]
    columns = ("subject", "group", "method", "session", "metric", "label", "scan", "value")
    write_table(tmp_path / "metrics.csv", columns, rows)
    write_comparison([tmp_path / "metrics.csv"], tmp_path / "comparison")
    assert (tmp_path / "comparison/accuracy.pdf").read_bytes().startswith(b"%PDF")
    (tmp_path / "references.bib").write_text("\n".join(map(format_bibtex, REFERENCES)))
    (tmp_path / "paper.tex").write_text(DOCUMENT)

    latex = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"]
    for command in (latex, ["bibtex", "paper"], latex, ["pdftotext", "paper.pdf"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    text = " ".join((tmp_path / "paper.txt").read_text().split())
    assert "Warning" not in (tmp_path / "paper.blg").read_text()
    assert "0.735 ± 0.024 *" in text
    assert f"[{len(REFERENCES)}] S. Zhao, T. Lau, J. Luo, E. I. C. Chang, and Y. Xu." in text
