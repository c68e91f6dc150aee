import pytest

import bayes_cl as bcl
from bayes_cl.experiments.inputs.arms import Arm, name_arms
from bayes_cl.experiments.inputs.specs import parse_coreset, parse_scheme


@pytest.mark.parametrize(
    ("spec", "scheme"),
    [
        ("VCL", bcl.VCL()),
        (
            "laplace:covariance=kronecker,curvature_weight=6",
            bcl.Laplace(covariance="kronecker", curvature_weight=6),
        ),
        (" vcl: kl-weight = 1e-2, local=False, lr=none", bcl.VCL(kl_weight=0.01, local=False)),
        ("coreset-only:scheme=vcl", bcl.CoresetOnly(bcl.VCL())),
    ],
)
def test_a_spec_gives_its_scheme(spec, scheme):
    assert parse_scheme(spec) == scheme


@pytest.mark.parametrize(
    ("parse", "spec", "cause"),
    [
        (parse_scheme, "laplas", "did you mean laplace"),
        (parse_scheme, "vcl:epoch=3", "did you mean epochs"),
        (parse_scheme, "vcl:epochs", "key=value"),
        (parse_scheme, "vcl:epochs=2,epochs=3", "twice"),
        (parse_scheme, "vcl:epochs=many", "whole number"),
        (parse_scheme, "vcl:local=no", "true or false"),
        (parse_scheme, "vcl:beta2=none", "needs a number"),
        (parse_scheme, "absent.py:Mine", "no file absent.py"),
        (parse_scheme, "mine.py", "mine.py:name"),
        (parse_coreset, "kcenter:4", "did you mean k-center"),
        (parse_coreset, "random", "size"),
        (parse_coreset, "random:-4", "positive"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(parse, spec, cause):
    with pytest.raises(bcl.InputError, match=cause):
        parse(spec)


def test_arms_are_named_by_their_specs_and_share_what_they_do_not_set():
    given = [
        "ewc:strength=1e+3+k-center:budget=9,refine=head",
        "vcl+none",
        bcl.VCL(epochs=2),
        Arm(bcl.SI(), "random:3"),
    ]
    arms = name_arms(given, "random:5", None)
    assert list(arms) == [*given[:2], "vcl:epochs=2", "si+random:3"]
    assert arms[given[0]].scheme == bcl.EWC(strength=1000)
    coresets = [
        bcl.coresets.KCenter(budget=9, refine="head"),
        None,
        bcl.coresets.Random(5),
        bcl.coresets.Random(3),
    ]
    assert [arm.coreset for arm in arms.values()] == coresets
    with pytest.raises(bcl.InputError, match="vcl is given twice"):
        name_arms(["vcl", bcl.VCL()], None, None)
