"""SURVEY and PLAN, without Nextflow."""

import sys

import pytest

from regpipe import InputError
from regpipe.data.methods import METHODS

ROWS = ("p,1,0,a.nii,,,,", "p,2,100,a.nii,a.nii,a.nii,a.nii,", "p,3,200,a.nii,a.nii,,,a.nii")


@pytest.fixture
def make_plan(tmp_path, run_planning):
    (tmp_path / "a.nii").touch()

    def make_plan(rows=ROWS, corrections=(), on_gpu_nodes=False, in_containers=False, **options):
        (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,t1,t1ce,t2,tumor_mask", *rows]))
        return run_planning(
            {"input": str(tmp_path / "scans.csv"), **options}, corrections, on_gpu_nodes, in_containers
        )[0]

    return make_plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "unet"}, "unet has to be trained on your cohort first"),
        (
            {"methods": "unet", "train": "true", "train_options": "--epoch 2"},
            "--train_options: No such option: --epoch",
        ),
        ({"train_options": "--epochs 2"}, "--train_options: needs --train"),
        ({"group_size": "4"}, "p, 1: a group needs 4 s"),
        ({"methods": "greedy", "preset": "thesis"}, "has no preset 'thesis'"),
        ({"methods": "magic"}, "method 'magic' is unknown"),
        ({"across_surgery": "true"}, "--across_surgery: needs --surgeries"),
        ({"methods": "solver,ants", "preserve_tumor_volume": "true"}, "ants does not support it"),
        ({"methods": "groupnet", "preserve_tumor_volume": "true"}, "groupnet does not support it"),
        ({"methods": "vtn"}, "vtn registers pairs; give --group_size 2"),
        ({"methods": "vtn", "group_size": "2"}, "vtn has to be trained"),
        (
            {"methods": "transmorph", "group_size": "2", "train": "true"},
            r"(?s)needs flair, t1, t1ce, t2 in every session.*t2 is missing for 2 of 3 scans, .* session '1'",
        ),
        ({"weights": str(METHODS["groupnet"].shipped_weights_path)}, "groupnet, which is not among the methods"),
        ({"methods": "unet", "train": "true", "train_options": "--size tiny"}, "--size has no effect on unet"),
        ({"preset": "best"}, "--preset: 'best' is not a valid value"),
        ({"tissue": "spm"}, "--tissue: 'spm' is not a valid value"),
        ({"refine": "maybe"}, "--refine: 'maybe' is not a valid value"),
        ({"recovery_days": "many"}, "--recovery_days: 'many' is not a valid value"),
        ({"threads": "0"}, "--threads"),
        ({"test_share": "1.5"}, "--test_share"),
        ({"contrasts": "flair,dwi"}, "contrast 'dwi' is unknown"),
        ({"contrasts": "t1"}, "session '1' has none of t1"),
        ({"models": "nowhere"}, "fetch-models"),
        ({"corrections": ["corrections/mask.nii.gz"]}, "such as sub-p_ses-1_label-brain_mask.nii.gz"),
    ],
)
def test_an_invalid_option_is_named(make_plan, options, message):
    with pytest.raises(InputError, match=message):
        make_plan(**options)


def test_missing_tools_are_named_with_their_commands_unless_containers_provide_them(make_plan, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("REGPIPE_TOOLS_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ants", None)
    options = {"methods": "solver,niftyreg", "tissue": "atropos"}
    with pytest.raises(InputError, match=r"(?s)regpipe install-tools ants.*conda-forge niftyreg"):
        make_plan(**options)
    assert make_plan(**options, in_containers=True).images == ["ants", "cpu", "niftyreg"]
    assert make_plan().images == ["cpu"]


def test_an_input_that_publishing_could_overwrite_is_rejected(make_plan, tmp_path):
    (tmp_path / "results/sub-p").mkdir(parents=True)
    (tmp_path / "results/sub-p/mask.nii").touch()
    with pytest.raises(InputError, match=r"row 5: tumor_mask .* lies among the results"):
        make_plan([*ROWS, "p,4,300,a.nii,,,,results/sub-p/mask.nii"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [["flair"], ["flair", "t1", "t1ce", "t2"], ["flair", "tumor_mask", "t1"]]),
        ({"contrasts": "flair", "tissue": "none"}, [["flair"], ["flair"], ["flair", "tumor_mask"]]),
        ({"contrasts": "T2, flair"}, [["flair"], ["flair", "t2", "t1"], ["flair", "tumor_mask", "t1"]]),
    ],
)
def test_a_task_gets_only_the_files_that_it_reads(make_plan, options, expected):
    assert [list(session.jobs["preprocess"].files) for session in make_plan(**options).sessions] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"methods": "solver,affine,groupnet"}, ()),
        ({"methods": "solver,greedy"}, ("flair",)),
        ({"methods": "solver,groupnet", "refine": "false"}, ("flair",)),
        ({"methods": "solver,greedy", "contrasts": "flair,t1"}, ("flair", "t1")),
    ],
)
def test_the_solver_matches_all_contrasts_unless_it_is_compared_with_a_flair_only_method(make_plan, options, expected):
    plan = make_plan(**options)
    assert plan.methods[0].job.options.contrasts == expected
    assert plan.growth.options.contrasts == (expected if "contrasts" in options else ())
    assert [method.reuses_growth for method in plan.methods[:2]] == [expected != ("flair",), False]


def test_an_option_changes_only_the_jobs_that_read_it(make_plan):
    default, changed = make_plan(), make_plan(screening="false", preset="tuned", threads="4")
    assert (changed.sessions, changed.methods, changed.growth) == (default.sessions, default.methods, default.growth)
    assert changed.subjects != default.subjects


def test_a_corrected_mask_overrides_a_supplied_one(make_plan):
    path = "corrections/sub-p_ses-3_label-tumor_mask.nii.gz"
    job = make_plan(corrections=[path]).sessions[2].jobs["preprocess"]
    assert (job.files["tumor_mask"], job.corrected_masks) == (path, ("tumor",))


def test_only_the_networks_request_a_gpu(make_plan):
    methods = make_plan(methods="solver,groupnet,greedy", device="cuda", on_gpu_nodes=True).methods
    assert [method.job.image for method in methods] == ["cpu", "cuda", "greedy"]
    assert [method.job.options.device for method in methods[:2]] == ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("preset", "requested", "expected"), [("quick", 20, 20), ("tuned", 20, 4), ("thesis", 20, 1), ("thesis", 1, 1)]
)
def test_a_slow_preset_gets_smaller_batches(make_plan, preset, requested, expected):
    methods = make_plan(methods="solver,elastix", preset=preset, batch_size=str(requested)).methods
    assert [method.batch_size for method in methods] == [requested, expected]


def test_a_series_over_the_limit_is_rejected(make_plan):
    with pytest.raises(InputError, match=r"101 \w+ with no surgery between them, which is over the limit of 100"):
        make_plan([f"p,{number},{10 * number},a.nii,,,," for number in range(101)], group_size="all")
