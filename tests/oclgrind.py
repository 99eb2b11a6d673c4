"""Runs conformance cases on a GPU's schedules under Oclgrind: `make oclgrind`.

Oclgrind interprets OpenCL kernels, and reports races, stray accesses and divergent barriers that
real drivers pass over. It is slow, so a case that runs out of time is counted as unfinished.
"""

import argparse
import faulthandler
import os
import sys
import tempfile
from collections import Counter

import devmem
import devmem_shaders as kl
from devmem_conformance import MissingCapability
from devmem_conformance.catalogue import all_cases
from devmem_conformance.results import Status
from devmem_conformance.worker import Worker, WorkerEnded

LEFT_OUT = "kernels/integers/casts_to_float_round_to_even"
"""Oclgrind's results for it are those of rounding an int64 twice, through a double."""


@devmem.kernel
def racy(out: kl.Buffer):
    out[kl.index() // 2] = kl.index()


def race():
    racy(out := devmem.device("opencl").empty(4, "int32"), grid=8)
    out.numpy()


def run(case_id):
    faulthandler.cancel_dump_traceback_later()  # the worker's stack would pass for a report
    (case,) = (case for case in all_cases() if case.id == case_id)
    try:
        with devmem.device("opencl").reopen(lockstep=32, emulated=False, units=16) as device:
            case.run(device)
    except MissingCapability:
        return "unsupported"
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    return "clean"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["kernels", "operators", "programs"])
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each case")
    parser.add_argument("--first", action="store_true", help="only each function's first values")
    options = parser.parse_args()
    cases = [case for case in all_cases() if any(map(case.matches, options.patterns))]
    cases = [case for case in cases if case.id != LEFT_OUT]
    if options.first:
        cases = [*{case.function: case for case in reversed(cases)}.values()][::-1]
    counts, worker = Counter(), Worker(options.timeout)
    try:
        worker.call(race)
        if "data race" not in worker.output():
            return "A deliberate race went unreported. Start this under `oclgrind --data-races`."
        for case in cases:
            worker = worker or Worker(options.timeout)
            try:
                outcome, report = worker.call(run, case.id), worker.output()
            except WorkerEnded as end:
                outcome = "unfinished"
                report = worker.output() + ("" if end.status is Status.TIMED_OUT else f"{end}\n")
                worker = worker.close()
            outcome = "reported" if report else outcome
            counts[outcome] += 1
            print(f"{outcome:12}{case.id}\n{report}", end="", flush=True)
    finally:
        if worker:
            worker.close()
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return bool(counts["reported"] or not counts["clean"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DEVMEM_CACHE"] = folder  # its keys cannot see Oclgrind's build options
        sys.exit(main())
