"""Checks what nvcc made of the kernels. `make check-disassembly` runs it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

THOR = "sm_110a"
MOST_PER_WEIGHT = 4
MOST_PER_TUNED_WEIGHT = 5.5  # in INT4, Q4_K, Q5_K and Q6_K; a Thor has time for 8 to 12
GATHERING = 1  # more in a tiled GEMM, which finds its next item and tokens in that loop
LARGE_TILE = 2  # more again for 96 tokens, whose products leave time for 12
BOTH_STREAMS = 0.5  # where the loop has TMA's copies and cp.async's, though only one kind runs
GEMMS = ("decode::decode_gemm", "decode::tiled_gemm")
ON_TENSOR_CORES = ("attention::flash", "encoder_flash", "delta::prepare", "delta::recur", *GEMMS)
NO_CONVERSION = "no hardware FP4 conversion"

CONVERSION = r"F2FP\.F16\.E2M1"  # of two weights
SCALING = r"HFMA2\S* R\d+, R\d"  # of two weights, by their group's scale and offset
TENSOR_CORE = r"HMMA\."
TMA = r"UTMALDG\.2D"
BARRIER_WAIT = r"SYNCS\.PHASECHK"
WIDE_LOAD = r"LDG(STS)?\.\S*\b(128|256)\b"
AWAIT, RELEASE = r"ACQBULK", r"PREEXIT"  # griddepcontrol.wait and .launch_dependents
GLOBAL_ACCESS = r"(LD|ST|LDG|STG|LDGSTS|ATOMG?|REDG?|UTMA(LDG|STG|REDG)|UBLK(CP|RED))\b"

ROOT = Path(__file__).parents[2]


class Instruction(NamedTuple):
    address: int
    text: str  # without its predicate


def parse_listing(listing):
    """The instructions of each kernel, by its symbol."""
    parts = re.split(r"Function : (\S+)", listing)[1:]
    line = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([^;]+);"
    return {
        symbol: [Instruction(int(at, 16), text.strip()) for at, text in re.findall(line, body)]
        for symbol, body in zip(parts[::2], parts[1::2], strict=True)
    }


def count(code, pattern):
    return sum(bool(re.match(pattern, instruction.text)) for instruction in code)


def loops_in(code):
    """A loop reaches from the target of a backward branch to the last such branch."""
    ends = {}
    for address, text in code:
        branch = re.match(r"BRA\b.*0x([0-9a-f]+)$", text)
        if branch and int(branch[1], 16) < address:
            ends[int(branch[1], 16)] = address
    return [[i for i in code if start <= i.address <= end] for start, end in ends.items()]


def is_brief(loop):
    """A wait for TMA, or the loop over the lanes that start a copy, which are only one."""
    return count(loop, f"{BARRIER_WAIT}|{TMA}") and not count(loop, TENSOR_CORE)


def assess_gemm(code, conversion=CONVERSION, most=MOST_PER_WEIGHT):
    """Gives instructions for each weight in the inner loop, or None, and what is wrong, or None.

    That loop is the smallest that loads, converts and multiplies. A kernel for several formats has
    one for each, and the worst counts.
    """
    loops = [loop for loop in loops_in(code) if not is_brief(loop)]
    for pattern, lack in (
        (conversion, NO_CONVERSION if conversion == CONVERSION else "no scaling"),
        (TENSOR_CORE, "no tensor-core instruction"),
        (WIDE_LOAD, "no 16-byte load"),
    ):
        loops = [loop for loop in loops if count(loop, pattern)]
        if not loops:
            return None, f"{lack} in the inner loop"
    innermost = [a for a in loops if not any(set(b) < set(a) for b in loops)]
    # Each instruction counts once, taken or not, so a loop within must convert too.
    within = [inner for loop in innermost for inner in loops_in(loop)]
    is_counted = all(count(inner, conversion) or is_brief(inner) for inner in within)
    if any(count(loop, r"CALL") for loop in innermost) or not is_counted:
        return None, "the inner loop has a call or a loop of unknown length"
    cost = max(len(loop) / (2 * count(loop, conversion)) for loop in innermost)
    return cost, None if cost < most else f"{cost:.2f} instructions for each weight"


def assess_wait(code):
    """What is wrong with a kernel that starts before the last one ends, or None."""
    if not count(code, AWAIT) or not count(code, RELEASE):
        return "no griddepcontrol.wait, or no launch_dependents"
    early = takewhile(lambda instruction: not re.match(AWAIT, instruction.text), code)
    if count(early, f"{GLOBAL_ACCESS}|EXIT|{RELEASE}"):
        return "an access, an exit or launch_dependents before griddepcontrol.wait"
    return None


def parse_frames(usage):
    """Each kernel's target, symbol and bytes of local memory, which hold spills and the stack."""
    parts = re.split(r"arch = (\S+)", usage)[1:]
    return [
        (target, symbol, int(stack) + int(local))
        for target, body in zip(parts[::2], parts[1::2], strict=True)
        for symbol, stack, local in re.findall(r"Function (\S+):\n.*STACK:(\d+).*LOCAL:(\d+)", body)
    ]


def cuobjdump(*arguments):
    wheels = Path(sysconfig.get_path("platlib")) / "nvidia/cu13/bin"
    path = os.pathsep.join([str(wheels), os.environ["PATH"], "/usr/local/cuda/bin"])
    program = shutil.which("cuobjdump", path=path)
    if not program or not shutil.which("nvdisasm", path=path):
        sys.exit("This needs cuobjdump and nvdisasm: see tests/requirements-disassembly.txt.")
    return subprocess.check_output(
        [program, *arguments], env=os.environ | {"PATH": path}, text=True
    )


def name_of(symbol):
    """As in `gemm<(Coding)2, 4>`."""
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    return name.replace("(anonymous namespace)::", "").removeprefix("void ")


def disassemble(files, *flags):
    listing = "".join(cuobjdump("-sass", *flags, file) for file in files)
    return {name_of(symbol): code for symbol, code in parse_listing(listing).items()}


def named(kernels, pattern):
    return {name: code for name, code in sorted(kernels.items()) if re.search(pattern, name)}


def nvfp4_gemms(kernels):
    codings = re.findall(
        r"^\s+CODING_(\w+),", (ROOT / "gpu/kernels/weights.h").read_text(), re.MULTILINE
    )
    return named(kernels, rf"Stage<\(Coding\){codings.index('NVFP4')},[^>]*true")


def tuned_gemms(kernels):
    return named(kernels, r"TunedStage<|Int4Stage<")


def check_gemms(kind, gemms, conversion, most):
    if {"tiled" in name for name in gemms} != {False, True}:
        yield f"a plain or a tiled {kind} GEMM is missing for {THOR}"
    for name, code in gemms.items():
        more = GATHERING * ("tiled" in name) + LARGE_TILE * bool(re.search(r"\b12[,>]", name))
        more += BOTH_STREAMS * bool(count(code, TMA))
        cost, problem = assess_gemm(code, conversion, most + more)
        if problem:
            yield f"{name}: {problem}"
        else:
            print(f"{name}: {cost:.2f} instructions for each weight")


def check_tensor_cores(kernels):
    for wanted in ON_TENSOR_CORES:
        variants = {name: code for name, code in kernels.items() if name.split("<")[0] == wanted}
        if not variants:
            yield f"there is no kernel {wanted} for {THOR}"
        for name, code in variants.items():
            if not count(code, TENSOR_CORE):
                yield f"{name}: no tensor-core instruction"
            if wanted in GEMMS and not count(code, WIDE_LOAD):
                yield f"{name}: no 16-byte load"


def check_tma(gemms):
    for name, code in gemms.items():
        if not count(code, TMA) or not count(code, BARRIER_WAIT):
            yield f"{name}: no TMA copy, or no wait for one"


def check_waits(kernels):
    problems = {name: assess_wait(code) for name, code in kernels.items()}
    yield from (f"{name}: {problem}" for name, problem in problems.items() if problem)
    print(f"{list(problems.values()).count(None)} kernels have {AWAIT} first, and then {RELEASE}")


def check_frames(objects, thor_kernels):
    frames = [frame for file in objects for frame in parse_frames(cuobjdump("-res-usage", file))]
    if sum(target == THOR for target, _, _ in frames) < len(thor_kernels):
        yield "cuobjdump did not give the resources of every kernel"
    for target, symbol, local_bytes in frames:
        if local_bytes:
            yield f"{name_of(symbol)}: {local_bytes} bytes of spills or stack on {target}"
    print(f"read the frames of {len(frames)} kernels for", *sorted({frame[0] for frame in frames}))


def check_control(files):
    verdicts = [assess_gemm(code)[1] for code in nvfp4_gemms(disassemble(files)).values()]
    if not verdicts or not all(verdict and NO_CONVERSION in verdict for verdict in verdicts):
        yield f"a build without the FP4 conversion was not refused for that: {verdicts}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", nargs="+", help=f"the kernels, with {THOR} among their targets")
    parser.add_argument("--control", nargs="+", required=True, help="the GEMMs for plain sm_110")
    arguments = parser.parse_args()
    kernels = disassemble(arguments.objects, "-arch", THOR)
    problems = [
        *check_gemms("NVFP4", nvfp4_gemms(kernels), CONVERSION, MOST_PER_WEIGHT),
        *check_gemms("tuned", tuned_gemms(kernels), SCALING, MOST_PER_TUNED_WEIGHT),
        *check_tma(nvfp4_gemms(kernels)),
        *check_tensor_cores(kernels),
        *check_waits(kernels),
        *check_frames(arguments.objects, kernels),
        *check_control(arguments.control),
    ]
    for problem in problems:
        print("FAIL", problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
