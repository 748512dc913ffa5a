from dataclasses import replace

import pytest

from tests import devices
from tuner.host.faults import default_build_fault, diagnose, memory_fault
from tuner.host.machine import Card, Hardware, Machine, Torch

H100 = Card("nvidia", "NVIDIA H100", "sm_90")
RTX_4090 = Card("nvidia", "NVIDIA GeForce RTX 4090", "sm_89")
RTX_5090 = Card("nvidia", "NVIDIA GeForce RTX 5090", "sm_120")
GTX_1080 = Card("nvidia", "NVIDIA GeForce GTX 1080", "sm_61")
K80 = Card("nvidia", "Tesla K80", "sm_37")
RADEON = Card("amd", "AMD Radeon 8060S", "gfx1151")
B300 = Card("nvidia", "NVIDIA B300", "sm_103")
GB10, MI355X, RX_6700_XT, RADEON_780M = (
    Card(gpu.vendor, gpu.name, gpu.arch)
    for gpu in (devices.GB10, devices.MI355X, devices.RX_6700_XT, devices.RADEON_780M)
)

CPU_ONLY = Torch("2.11.0+cpu", "cpu")
CU126 = Torch("2.11.0+cu126", "nvidia", 12, ("sm_50", "sm_60", "sm_75", "sm_86", "sm_90"))
CU130 = Torch("2.11.0+cu130", "nvidia", 13, ("sm_75", "sm_86", "sm_90", "sm_120", "compute_120"))
ROCM = Torch("2.11.0+rocm7.1", "amd", 0, ("gfx90a", "gfx942", "gfx1100", "gfx1151"))
ROCM_7_2 = Torch("2.11.0+rocm7.2", "amd", 0, ("gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151"))
CU128 = Torch("2.10.0+cu128", "nvidia", 12, ("sm_70", "sm_80", "sm_90", "sm_100", "sm_120"))
# As nvrtcGetSupportedArchs lists them, for NVRTC 12.8 and 13.0.
NVRTC_SMS = {
    12: (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120),
    13: (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
}


def machine(card, torch, driver=(13, 0), opens=True, **facts):
    sees = opens and torch.vendor == card.vendor
    compilers = {"nvidia": f"nvrtc {torch.cuda_major}.0", "amd": "hiprtc 7.1.0", "cpu": "g++ 12"}
    found = Machine(
        python="/my env/python",
        hardware=Hardware((card,), driver if card.vendor == "nvidia" else None),
        torch=replace(torch, cards=(card,) if sees else ()),
        compilers={vendor: compilers[vendor] for vendor in (torch.vendor, "cpu")},
        compiler_archs=tuple(f"sm_{sm}" for sm in NVRTC_SMS.get(torch.cuda_major, ())),
    )
    return replace(found, **facts)


@pytest.mark.parametrize(
    "healthy",
    [
        machine(H100, CU130),
        machine(RTX_4090, CU130, tune_owner="tuner"),
        machine(GTX_1080, CU126),
        machine(H100, CU126, driver=(12, 2)),
        machine(RTX_5090, replace(CU130, archs=("sm_90", "compute_90"))),
        machine(RADEON, ROCM),
        machine(GB10, CU130),
        machine(RADEON_780M, replace(ROCM_7_2, archs=("gfx1103",))),
        # Under HSA_OVERRIDE_GFX_VERSION only the kernel driver still knows the card.
        machine(replace(RX_6700_XT, arch="gfx1030"), ROCM_7_2, hardware=Hardware((RX_6700_XT,))),
        machine(RADEON, replace(ROCM, archs=("gfx11-generic",))),
        machine(H100, CU130, hardware=Hardware((H100, RADEON), (13, 0))),
        machine(H100, CPU_ONLY, hardware=Hardware()),
    ],
)
def test_a_healthy_machine_has_no_fault(healthy):
    assert diagnose(healthy) == []


@pytest.mark.parametrize(
    ("sick", "problem", "mend"),
    [
        (machine(H100, CPU_ONLY), "CPU-only build and cannot use the NVIDIA H100", "whl/cu130"),
        (machine(H100, CPU_ONLY, driver=(12, 4)), "CPU-only", "whl/cu126"),
        (machine(GTX_1080, CPU_ONLY), "CPU-only", "whl/cu126"),
        (machine(RADEON, CPU_ONLY), "CPU-only", "'/my env/python' -m pip install"),
        (machine(RADEON, CU130), "is a CUDA build", "whl/rocm"),
        (machine(H100, CU130, (12, 4), opens=False), "driver is too old", "update the driver, or"),
        (machine(RTX_5090, CU130, (12, 8), opens=False), "runs CUDA 12.8", "whl/cu128"),
        (machine(H100, CU126, (11, 8), opens=False), "too old", "update the NVIDIA driver"),
        (machine(GTX_1080, CU130), "nvrtc 13.0 cannot compile for", "whl/cu126"),
        (machine(RTX_5090, CU126), "has no code for the NVIDIA GeForce RTX 5090", "whl/cu130"),
        (machine(K80, CU126), "cannot compile for the Tesla K80", "so old a card"),
        (machine(RADEON, replace(ROCM, archs=("gfx1100",))), "has no code for", "whl/rocm"),
        (
            machine(RADEON, ROCM, compiler_errors={"amd": "libhiprtc was not found; get it"}),
            "libhiprtc was not found",
            "whl/rocm",
        ),
        (machine(RADEON, ROCM, opens=False), "cannot open", "render,video"),
        (machine(RX_6700_XT, CPU_ONLY), "CPU-only", "VERSION=10.3.0`, so that it takes the code"),
        (machine(RX_6700_XT, CU130), "is a CUDA build", "whl/rocm"),
        (
            machine(MI355X, ROCM, compiler_archs=("gfx90a", "gfx942")),
            "cannot compile for the AMD Instinct MI355X (gfx950)",
            "whl/rocm7.2",
        ),
    ],
)
def test_a_card_that_cannot_be_used_has_one_fault_with_its_mend(sick, problem, mend):
    (fault,) = diagnose(sick)
    assert problem in fault.problem
    assert mend in fault.mend
    assert fault.stops == "cuda:0"


@pytest.mark.parametrize(
    ("card", "mend"),
    [
        (RX_6700_XT, "run `export HSA_OVERRIDE_GFX_VERSION=10.3.0`"),
        (RADEON_780M, "run `export HSA_OVERRIDE_GFX_VERSION=11.0.0`"),
        (Card("amd", "AMD GPU", "gfx1170"), "install a PyTorch that AMD's"),
    ],
)
def test_the_mend_is_never_the_wheel_that_is_installed(card, mend):
    (fault,) = diagnose(machine(card, ROCM_7_2))
    assert fault.mend.startswith(mend)
    assert "pip install" not in fault.mend


def test_an_override_is_not_advised_outright_beside_a_card_that_it_would_break():
    cards = (RADEON, RX_6700_XT)
    (fault,) = diagnose(replace(machine(RADEON, ROCM_7_2), torch=replace(ROCM_7_2, cards=cards)))
    assert (fault.stops, fault.mend.partition(",")[0]) == ("cuda:1", "use another card")


@pytest.mark.parametrize(("card", "target"), [(GB10, "sm_120"), (B300, "sm_100")])
def test_a_card_that_is_newer_than_nvrtc_is_a_warning(card, target):
    (fault,) = diagnose(machine(card, CU128))
    assert f"({card.arch}), so kernels are built for {target}" in fault.problem
    assert fault.stops is None


def test_an_old_second_card_does_not_stop_the_first():
    both = machine(H100, CU130)
    both = replace(both, torch=replace(CU130, cards=(H100, GTX_1080)))
    assert [fault.stops for fault in diagnose(both)] == ["cuda:1"]


@pytest.mark.parametrize(
    ("facts", "words", "stops"),
    [
        ({"compiler_errors": {"cpu": "no C++ compiler; install g++"}}, "install g++", "cpu"),
        ({"tune_owner": "ray"}, "belongs to the package ray; run `python -m tuner`", None),
        ({"cache": "/c", "cache_error": "Permission denied"}, "set TUNER_CACHE", None),
        ({"hardware": Hardware(driver_error=803)}, "error 803", None),
    ],
)
def test_other_faults_leave_the_gpu_alone(facts, words, stops):
    (fault,) = diagnose(machine(H100, CU130, **facts))
    assert words in str(fault)
    assert fault.stops == stops


def test_too_little_memory_is_a_warning_with_both_amounts():
    assert memory_fault("cuda:0", 3_500_000_000) is None
    assert memory_fault("cpu", 1_500_000_000) is None
    fault = memory_fault("cuda:0", 1_500_000_000)
    assert "1.5 GB" in fault.problem
    assert "3 GB" in fault.problem
    assert fault.stops is None


def test_the_default_build_serves_all_but_amd_old_cards_and_old_drivers():
    def mend(*cards, driver=(13, 0)):
        fault = default_build_fault(Hardware(cards, driver), "python")
        return fault and fault.mend.rpartition("/")[2]

    assert mend() is mend(H100) is mend(H100, RADEON) is None
    assert mend(GTX_1080) == mend(H100, driver=(12, 6)) == "cu126"
    assert mend(RADEON, driver=None).startswith("rocm")
