import re
from dataclasses import asdict, replace

import phantom
import pytest

from regpipe.data.architecture import Architecture
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.methods import METHODS
from regpipe.data.options import Options
from regpipe.io.session import read_session
from regpipe.pipeline.subject import prepare_series
from regpipe.registration.group import register_group
from regpipe.registration.method import load_method
from regpipe.report.methods import describe_methods
from regpipe.report.provenance import RunProvenance, SessionCounts
from regpipe.report.references import format_reference

EMPTY_RUN = RunProvenance("9.9", GroupingRules())


def describe_run(**fields):
    paragraph, keys = describe_methods(replace(EMPTY_RUN, **fields))
    return paragraph, list(map(format_reference, keys))


def find_reference(paragraph, references, phrase):
    """The reference that is cited directly after `phrase`."""
    return references[int(re.search(re.escape(phrase) + r" \[(\d+)", paragraph)[1]) - 1]


def test_the_recorded_provenance_of_sessions_and_methods_is_phrased():
    scan = phantom.simulate_scan()
    session = read_session({"flair": scan.image, "t1": scan.image, "brain_mask": scan.brain})
    sessions, alignment = prepare_series(
        [replace(session, coregistered={"t1"})] * 2, Options(tissue="builtin", screening=False)
    )
    affine = register_group(sessions, alignment, load_method(Options(methods=("affine",), device="cpu")))
    groupnet = load_method(Options(methods=("groupnet",), refine=False, device="cpu"))
    paragraph, references = describe_run(
        methods={"affine": affine.provenance, "groupnet": groupnet.provenance},
        group_contrasts={"affine": [(affine.provenance["contrasts"], 1)]},
        sources={kind: {source: 2} for kind, source in sessions[0].sources.items()},
    )
    assert "Brain masks were supplied with the data for 2 visits." in paragraph
    assert "Tissue labels were estimated by regpipe on T1 with a hidden Markov" in paragraph
    assert find_reference(paragraph, references, "random field model").startswith("Zhang Y, Brady M, Smith S.")
    assert "the linear alignment alone (on FLAIR in 1 group)" in paragraph
    assert f"(weights {groupnet.provenance['weights']}; not refined)" in paragraph


def test_corrected_and_built_in_masks_are_not_phrased_as_tools():
    paragraph, _ = describe_run(sources={"brain": {"corrected": 1, "built-in": 2}})
    assert "Brain masks were corrected manually for 1 visit and estimated by regpipe for 2 visits." in paragraph


@pytest.mark.parametrize(
    ("source", "title"),
    [
        ("HD-BET 2.0.1, weights ab12", "brain extraction"),
        ("HD-GLIO 1.5, weights ab12", "tumour response"),
        ("nnU-Net 2.6.2, weights ab12", "self-configuring"),
        ("Atropos (antspyx 0.6.3) on T1", "n-tissue"),
        ("FAST (FSL 6.0.7) on FLAIR", "hidden Markov"),
    ],
)
def test_a_segmentation_tool_is_cited(source, title):
    assert title in find_reference(*describe_run(sources={"labels": {source: 1}}), f"made with {source}")


def test_every_step_is_named_and_each_reference_is_numbered_once_in_order():
    paragraph, references = describe_run(
        rules=GroupingRules("all", 30, 10, 500),
        methods={"ants": {"tool": "ANTs 0.6.3", "preset": "quick"}, "unet": {}},
        group_contrasts={"unet": [(["flair", "t1"], 5), (["flair"], 1)]},
        sessions=SessionCounts(1201),
        sources={"brain": {"supplied": 1, "HD-BET 2.0.1 (fast)": 1200}},
        contrasts=["flair", "t1"],
        growth_method="groupnet",
    )
    for phrase in (
        "FLAIR and T1 scans were processed with regpipe 9.9",
        "supplied with the data for 1 visit and made with HD-BET",
        "for 1,200 visits",
        "0 to 30 days",
        "all the scans",
        "10 to 500 days",
        "(ANTs 0.6.3; preset quick)",
        "(on FLAIR and T1 in 5 groups; on FLAIR in 1 group)",
        "N4 [3] in 1,201 of 1,201 visits",
        "Growth was measured",
    ):
        assert phrase in paragraph
    assert list(dict.fromkeys(re.findall(r"\[(\d+)\]", paragraph))) == [str(n + 1) for n in range(len(references))]
    assert "Markov" not in "".join(references)


def test_a_pairwise_architecture_and_volume_preservation_are_described():
    architecture = Architecture("transmorph", 2, 4, "tiny", affine=False, soft_mask="sine")
    methods = {"transmorph": {"design": asdict(architecture), "preserve_tumor_volume": True}}
    paragraph, references = describe_run(methods=methods, growth_method="solver")
    for phrase in ("reduced size, on 4 mm", "without the Inception", "without the rigid", "sine tumor mask"):
        assert phrase in paragraph
    assert "split into expansion" not in paragraph
    assert "Preserving tumor volumes" in find_reference(paragraph, references, "preserve the tumor's volume")


def test_steps_that_did_not_run_are_omitted():
    paragraph, references = describe_run(methods={"solver": {"device": "cpu"}}, sources={"brain": {"built-in": 4}})
    text = paragraph + "".join(references)
    assert not re.search("Growth|Tumor masks|Tissue labels|other contrasts|HD-BET|ANTs|Markov", text)


def test_a_run_that_stopped_after_preprocessing_claims_no_registration():
    paragraph, _ = describe_run(methods={"solver": {}}, growth_method="solver", preprocess_only=True)
    assert "stopped after preprocessing" in paragraph
    assert not re.search("solver|Growth|group", paragraph)


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"affine"}))
def test_every_method_has_a_reference(method):
    assert len(describe_run(methods={method: {}})[1]) == len(describe_run()[1]) + 1


def test_n4_and_the_template_are_not_cited_if_they_ran_for_no_session():
    paragraph, references = describe_run(sessions=SessionCounts(3, uncorrected=3, unfitted=3))
    assert "Bias was not corrected." in paragraph
    assert not re.search("N4|ICBM|atlases", paragraph + "".join(references))
