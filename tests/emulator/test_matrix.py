"""Our ops on every AMD target, emulated, against float64. A seeded sample, unless `--whole-matrix` is given."""

import itertools

import pytest

from tests.emulator import cases, quantised
from tests.layers import rowwise


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", cases.matrix(metafunc.config.getoption("whole_matrix")), ids=str)


@pytest.mark.slow
@pytest.mark.compiles
def test_the_assembly_gives_what_float64_does(case):
    cases.run(case)


def test_the_sample_brings_every_feature_and_dtype_to_every_target():
    sample = cases.matrix(whole=False)
    attending = [case for case in sample if case.check not in (quantised.product, rowwise.emulated)]
    met = {(case.arch, x) for case in attending for x in (*case.features, case.dtype, case.dim, case.addressing)}
    assert met >= set(itertools.product(cases.TARGETS, (*cases.FEATURES, *cases.HALVES, 64, 128, *cases.ADDRESSING)))
    assert set(sample) < set(cases.matrix(whole=True))
    assert {case.arch for case in set(sample) - set(attending) if "shuffled" in case.features} == set(cases.TARGETS)
