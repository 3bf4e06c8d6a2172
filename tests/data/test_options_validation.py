from dataclasses import fields
from pathlib import Path

import pytest

from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.options import CohortOptions, Options
from regpipe.errors import InputError

INVALID_OPTIONS = [
    ({"tissue": "spm"}, "--tissue: 'spm' is unknown: choose among builtin, atropos, fast, none"),
    ({"space": "mni"}, "--space: 'mni' is unknown"),
    ({"device": "gpu"}, "--device: 'gpu' is unknown"),
    ({"threads": 0}, "--threads: 0 is below 1"),
    ({"methods": " , "}, "--methods: is empty"),
    ({"methods": "solver,magic"}, "method 'magic' is unknown"),
    ({"contrasts": "flair,dwi"}, "contrast 'dwi' is unknown"),
    ({"methods": "solver,ants", "preserve_tumor_volume": True}, "--preserve-tumor-volume: ants does not support it"),
    ({"methods": "ants,greedy", "preset": "thesis"}, "method 'greedy' has no preset 'thesis'"),
    ({"methods": "ants", "preset": "best"}, "method 'ants' has no preset 'best'"),
]


@pytest.mark.parametrize("options_class", [Options, CohortOptions])
@pytest.mark.parametrize(("values", "message"), INVALID_OPTIONS)
def test_invalid_option_is_named(options_class, values, message):
    with pytest.raises(InputError, match=f"^{message}"):
        options_class.from_values(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"until": "register"}, "--until: 'register' is unknown"),
        ({"across_surgery": True, "surgeries": ""}, "--across_surgery: needs --surgeries"),
        ({"train_options": "--epochs 2"}, "--train_options: needs --train"),
        ({"batch_size": 0}, "--batch_size: 0 is below 1"),
        *(({"test_share": value}, "--test_share: .* range 0 to 1") for value in (-0.1, 1.1, float("nan"))),
        *(({"group_size": value}, "--group_size: .* neither") for value in ("1", "-3", "2.5", "", "many")),
        ({"group_size": "3", "across_surgery": True, "surgeries": "s.csv"}, "--group_size: cannot be 3"),
        ({"min_span_days": 4000}, "--max_span_days: 3287 is below"),
    ],
)
def test_invalid_cohort_option_is_named(values, message):
    with pytest.raises(InputError, match=f"^{message}"):
        _ = CohortOptions.from_values(values).rules


def test_cohort_defaults_differ_only_in_tissue_and_space():
    shared = CohortOptions().select(*(field.name for field in fields(Options)))
    assert shared == Options(tissue="builtin", space="icbm")
    assert (Options().tissue, Options().space) == ("none", "auto")


def test_from_values_converts_text_and_sequences_alike():
    expected = Options(methods=("vtn", "solver"), contrasts=("flair", "t2"), weights=(Path("a"),), models=Path("m"))
    as_text = {"methods": "vtn, solver,,vtn", "contrasts": "T2, flair", "weights": "a", "models": "m"}
    as_sequences = {"methods": ["vtn", "solver"], "contrasts": ("t2", "FLAIR"), "weights": ["a"], "models": Path("m")}
    assert Options.from_values(as_text) == Options.from_values(as_sequences) == expected
    assert hash(Options.from_values(as_sequences)) == hash(expected)


def test_from_values_ignores_none_and_other_names_but_not_false_or_zero():
    assert Options.from_values({"methods": None, "models": "", "out": "x", "batch_size": 0}) == Options()
    options = CohortOptions.from_values({"screening": False, "test_share": 0, "recovery_days": 0})
    assert (options.screening, options.test_share, options.rules.recovery_days) == (False, 0, 0)


def test_from_values_keeps_a_comma_in_a_listed_path():
    assert Options.from_values({"weights": ["a,b"], "models": "c,d"}) == Options(
        weights=(Path("a,b"),), models=Path("c,d")
    )


@pytest.mark.parametrize(("group_size", "expected"), [(None, 3), ("4", 4), (4, 4), ("ALL", "all")])
def test_rules_parse_the_group_size(group_size, expected):
    assert CohortOptions.from_values({"group_size": group_size}).rules == GroupingRules(expected)


def test_rules_across_surgery_have_their_own_defaults():
    options = CohortOptions(across_surgery=True, surgeries=Path("s.csv"), recovery_days=30)
    assert options.rules == GroupingRules(2, recovery_days=30, min_span_days=0, across_surgery=True)


def test_select_resets_every_other_option():
    options = CohortOptions(device="cpu", contrasts=("t1",), refine=False, threads=3, batch_size=5)
    assert options.select() == Options()
    assert options.select("device", "refine") == Options(device="cpu", refine=False)
    assert options.select("device", "contrasts", device="cuda") == Options(device="cuda", contrasts=("t1",))


def test_select_validates_its_result():
    with pytest.raises(InputError, match="groupnet does not support it"):
        Options(preserve_tumor_volume=True).select("preserve_tumor_volume", methods=("groupnet",))
