"""The file that `doctor --contract` writes, for a bug report or a pull request."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.privacy import anonymous
from tuner.core.versions import own_versions
from tuner.families import BACKWARD_NAMES, built_in
from tuner.host.machine import Card, Machine, write_error
from tuner.jobs.doctor.contract.attempts import Attempt, attempts, compile_ahead
from tuner.jobs.doctor.contract.backward import BACKWARD_INPUTS
from tuner.jobs.doctor.contract.hard_inputs import GPU_ONLY, HARD_INPUTS
from tuner.jobs.doctor.examination import DeviceReport, Examination
from tuner.store.files import to_plain, writing


@dataclass(frozen=True)
class FamilyFindings:
    family: str
    source_hash: str
    device: Device
    attempts: list[Attempt]


@dataclass(frozen=True)
class Findings:
    ok: bool  # the doctor found the machine usable, and no input failed or crashed
    versions: dict[str, str]
    cards: list[Card]  # with those that could not be opened
    faults: list[str]  # those that stop a device. Warnings and mends name the user's folders
    families: list[FamilyFindings]


def require_writable(path: Path) -> None:
    """Asked before the minutes of work that would otherwise be lost."""
    if not path.exists() and (reason := write_error(path.parent)):
        raise UsageError(f"cannot write {path}: {reason}")


def run_contract(examination: Examination, on_family: Callable[[str, Device], None]) -> Findings:
    found = []
    for report in contract_devices(examination):
        names = [n for n in HARD_INPUTS if report.device.vendor != "cpu" or n not in GPU_ONLY]
        for family in report.families:
            on_family(family, report.device)
            if family in BACKWARD_NAMES:
                tried = list(attempts(family, report.name, list(BACKWARD_INPUTS)))
            else:
                compile_ahead(family, report.name)
                tried = list(attempts(family, report.name, names))
            found.append(FamilyFindings(family, built_in(family).source_hash, report.device, tried))
    ok = examination.ok and not any(a.is_fault for family in found for a in family.attempts)
    machine = examination.machine
    faults = [anonymous(fault.problem) for fault in examination.faults if fault.stops]
    return Findings(ok, _versions(machine), list(machine.cards.values()), faults, found)


def contract_devices(examination: Examination) -> list[DeviceReport]:
    """One GPU of each model that opened, or on a machine without a GPU the CPU."""
    has_gpu = bool(examination.machine.cards)
    models: dict[object, DeviceReport] = {}
    for report in examination.devices:
        if (report.name != "cpu") == has_gpu:
            models.setdefault(report.device.identity, report)
    return list(models.values())


def write_findings(findings: Findings, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(to_plain(findings), indent=2) + "\n")


def _versions(machine: Machine) -> dict[str, str]:
    versions = own_versions() | {"torch": machine.torch.version}
    versions |= {f"{vendor} compiler": name for vendor, name in machine.compilers.items()}
    if driver := machine.hardware.driver_cuda:
        versions["driver"] = f"CUDA {driver[0]}.{driver[1]}"
    return {what: anonymous(version) for what, version in versions.items()}
