from tuner.backends import open_backend
from tuner.core.problem import Variant
from tuner.families import built_in
from tuner.jit.build import build
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel


def test_a_pass_records_the_largest_error_of_all_cases_and_every_element():
    backend, family = open_backend("cpu"), built_in("cpu")
    variant, config = Variant("fp32", 32, 32, "bias", softcap=False), family.complete({})
    binary = build(family.source(variant, config, backend.device))
    kernel = Kernel(backend, family, variant, config, binary)
    cases = awkward_cases(variant, backend.torch_device)
    errors = [case.expected.error(kernel(case.inputs)[0]) for case in cases]

    verdict = check(kernel, cases)
    assert (verdict.fault, verdict.error) == (None, max(errors))
    assert verdict.tolerance == cases[errors.index(max(errors))].expected.tolerance
    assert verdict.compared == sum(case.expected.values.numel() for case in cases)
