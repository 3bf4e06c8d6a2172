"""The references that the methods paragraph can cite, as text and as BibTeX."""

import re
from typing import NamedTuple


class Issue(NamedTuple):
    volume: int
    number: int
    pages: str


class Reference(NamedTuple):
    """`authors` are in Vancouver style. `source` is the journal if there is an `issue`."""

    authors: str
    title: str
    source: str
    year: int | None = None
    issue: Issue | None = None


REFERENCES = {
    "ants": Reference(
        "Avants BB, Tustison NJ, Song G, Cook PA, Klein A, Gee JC",
        "A reproducible evaluation of ANTs similarity metric performance in brain image registration",
        "NeuroImage",
        year=2011,
        issue=Issue(54, 3, "2033-2044"),
    ),
    "atropos": Reference(
        "Avants BB, Tustison NJ, Wu J, Cook PA, Gee JC",
        "An open source multivariate framework for n-tissue segmentation with evaluation on public data",
        "Neuroinformatics",
        year=2011,
        issue=Issue(9, 4, "381-400"),
    ),
    "elastix": Reference(
        "Klein S, Staring M, Murphy K, Viergever MA, Pluim JPW",
        "elastix: a toolbox for intensity-based medical image registration",
        "IEEE Trans Med Imaging",
        year=2010,
        issue=Issue(29, 1, "196-205"),
    ),
    "fast": Reference(
        "Zhang Y, Brady M, Smith S",
        "Segmentation of brain MR images through a hidden Markov random field model and the expectation-maximization "
        "algorithm",
        "IEEE Trans Med Imaging",
        year=2001,
        issue=Issue(20, 1, "45-57"),
    ),
    "greedy": Reference(
        "Yushkevich PA, Pluta J, Wang H, Wisse LEM, Das S, Wolk D",
        "Fast automatic segmentation of hippocampal subfields and medial temporal lobe subregions in 3 Tesla and 7 "
        "Tesla T2-weighted MRI",
        "Alzheimers Dement",
        year=2016,
        issue=Issue(12, 7, "P126-P127"),
    ),
    "hd-bet": Reference(
        "Isensee F, Schell M, Pflueger I, et al",
        "Automated brain extraction of multisequence MRI using artificial neural networks",
        "Hum Brain Mapp",
        year=2019,
        issue=Issue(40, 17, "4952-4964"),
    ),
    "hd-glio": Reference(
        "Kickingereder P, Isensee F, Tursunova I, et al",
        "Automated quantitative tumour response assessment of MRI in neuro-oncology with artificial neural networks: "
        "a multicentre, retrospective study",
        "Lancet Oncol",
        year=2019,
        issue=Issue(20, 5, "728-740"),
    ),
    "icbm": Reference(
        "Fonov V, Evans AC, Botteron K, Almli CR, McKinstry RC, Collins DL",
        "Unbiased average age-appropriate atlases for pediatric studies",
        "NeuroImage",
        year=2011,
        issue=Issue(54, 1, "313-327"),
    ),
    "n4": Reference(
        "Tustison NJ, Avants BB, Cook PA, et al",
        "N4ITK: improved N3 bias correction",
        "IEEE Trans Med Imaging",
        year=2010,
        issue=Issue(29, 6, "1310-1320"),
    ),
    "nextflow": Reference(
        "Di Tommaso P, Chatzou M, Floden EW, Barja PP, Palumbo E, Notredame C",
        "Nextflow enables reproducible computational workflows",
        "Nat Biotechnol",
        year=2017,
        issue=Issue(35, 4, "316-319"),
    ),
    "niftyreg": Reference(
        "Modat M, Ridgway GR, Taylor ZA, et al",
        "Fast free-form deformation using graphics processing units",
        "Comput Methods Programs Biomed",
        year=2010,
        issue=Issue(98, 3, "278-284"),
    ),
    "nnu-net": Reference(
        "Isensee F, Jaeger PF, Kohl SAA, Petersen J, Maier-Hein KH",
        "nnU-Net: a self-configuring method for deep learning-based biomedical image segmentation",
        "Nat Methods",
        year=2021,
        issue=Issue(18, 2, "203-211"),
    ),
    "thesis": Reference(
        "Chinea Hammecher C",
        "Groupwise registration for longitudinal MRI analysis of glioma based on deep learning",
        "Master's thesis, Delft University of Technology and Erasmus MC",
    ),
    "transmorph": Reference(
        "Abderezaei J, Pionteck A, Chopra A, Kurt M",
        "3D Inception-based TransMorph: pre- and post-operative multi-contrast MRI registration in brain tumors",
        "arXiv:2212.04579",
        year=2022,
    ),
    "volume": Reference(
        "Dong, et al",
        "Preserving tumor volumes for unsupervised medical image registration",
        "ICCV 2023; arXiv:2309.10153",
        year=2023,
    ),
    "voxelmorph": Reference(
        "Balakrishnan G, Zhao A, Sabuncu MR, Guttag J, Dalca AV",
        "VoxelMorph: a learning framework for deformable medical image registration",
        "IEEE Trans Med Imaging",
        year=2019,
        issue=Issue(38, 8, "1788-1800"),
    ),
    "vtn": Reference(
        "Zhao S, Lau T, Luo J, Chang EIC, Xu Y",
        "Unsupervised 3D end-to-end medical image registration with volume tweening network",
        "IEEE J Biomed Health Inform",
        year=2020,
        issue=Issue(24, 5, "1394-1404"),
    ),
}


def format_reference(key: str) -> str:
    authors, title, source, year, issue = REFERENCES[key]
    return f"{authors}. {title}. {source}{f' {year};{issue.volume}({issue.number}):{issue.pages}' if issue else ''}."


def format_bibtex(key: str) -> str:
    """The title has double braces, so that a style keeps the case of its acronyms."""
    authors, title, source, year, issue = REFERENCES[key]
    fields = {"author": " and ".join(map(_format_author, authors.split(", "))), "title": f"{{{title}}}", "year": year}
    if issue:
        fields |= {"journal": source, **issue._asdict(), "pages": issue.pages.replace("-", "--")}
    else:
        fields["howpublished"] = source
    lines = (f"  {name} = {{{value}}},\n" for name, value in fields.items() if value)
    return f"@{'article' if issue else 'misc'}{{{key},\n{''.join(lines)}}}\n"


def _format_author(name: str) -> str:
    """BibTeX needs a comma before the initials, and a period after each."""
    if name == "et al":
        return "others"
    return re.sub(r" ([A-Z]+)$", lambda match: f", {'. '.join(match[1])}.", name)
