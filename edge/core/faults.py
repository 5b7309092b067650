"""The faults that a device can report, each with its code, message and remedy."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class _FaultDefinition:
    text: str  # a format string; {} is replaced by the detail
    fix: str
    stops_jobs: bool = True  # a wheel cell is not ready while the fault is active


class FaultCode(Enum):
    NO_FRAMES = _FaultDefinition(
        "no frames from the instrument: {}",
        "check the instrument's power and cable, and link.address",
    )
    SECOND_INSTRUMENT = _FaultDefinition(
        "a second instrument is connected, and is not inspected: {}",
        "use one device per instrument, or disconnect one instrument",
    )
    WRONG_INSTRUMENT = _FaultDefinition(
        "the instrument {}",
        "set `instrument` to the profile of the connected instrument, or connect the expected "
        "instrument and power-cycle it",
    )
    UNTESTED = _FaultDefinition(
        "rail is going untested: {}", "check the water, the probes and the speed, and pass again"
    )
    PROFILE_MISFIT = _FaultDefinition(
        "the profile does not fit the last joint: {}",
        "check the probe positions, or push over a joint and run `flawd calibrate`",
    )
    REFERENCE_FAILED = _FaultDefinition(
        "the last reference check missed {}",
        "check probes, cables, water and gain, and how the reflectors are listed; "
        "then run the reference rail or wheel again",
        stops_jobs=False,
    )
    REFERENCE_DUE = _FaultDefinition(
        "the reference wheel is due for recipe {}",
        "run it as a reference job: no wheel is reported as ok until then",
        stops_jobs=False,
    )
    PLC_SILENT = _FaultDefinition(
        "the PLC is silent: {}",
        "check its cable and program, and modbus.plc; it must change register 0 as a heartbeat",
        stops_jobs=False,
    )
    LAG = _FaultDefinition(
        "analysis lags: {}", "reduce the speed; `flawd bench` measures this device's throughput"
    )
    HUNG = _FaultDefinition("the pipeline has been stalled for {}", "`systemctl restart flawd`")
    THREAD_DIED = _FaultDefinition(
        "a thread died: {}", "`systemctl restart flawd`, and send the `flawd support` archive"
    )
    REGISTER = _FaultDefinition(
        "the defect register failed, so alarms are not matched with known defects: {}",
        "alarms are still recorded and sent; start a new run, and send the `flawd support` archive",
    )
    ENGINE = _FaultDefinition("the engine failed: {}", "`flawd rollback`")
    OTHER_BUNDLE = _FaultDefinition(
        "the flashed bundle does not start, so a fallback bundle is active: {}",
        "flash a bundle signed by a trusted key, or `flawd rollback`",
        stops_jobs=False,
    )
    RECORDING = _FaultDefinition(
        "cannot record: {}",
        "make the state directory writable, free disk space, or lower storage.keep_free_mb",
    )
    JOURNAL = _FaultDefinition(
        "the journal cannot be written: {}",
        "make the state directory writable, free disk space or replace the disk; "
        "alarms are being sent without being recorded",
    )
    DAMAGED_FILE = _FaultDefinition(
        "a file was damaged: {}",
        "keep the quarantined file, check the disk, then `systemctl restart flawd`",
        stops_jobs=False,
    )


@dataclass(frozen=True)
class Fault:
    code: FaultCode
    detail: str

    def __str__(self) -> str:
        return self.code.value.text.format(self.detail)
