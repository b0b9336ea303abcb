"""The disassembly check, on listings that are made up to pass and to fail."""

import pytest

from check_kernels import Instruction, assess_gemm, assess_wait, parse_frames, parse_listing

LOAD = "@!P0 LDGSTS.E.BYPASS.LTC128B.128 [R1], desc[UR4][R2.64]"
CONVERT = "F2FP.F16.E2M1.UNPACK_B R4, R5"
MULTIPLY = "HMMA.16816.F32 R8, R4, R6, R8"
ADD = "IADD3 R1, PT, PT, R1, 0x10, RZ"


def assess(body, before=ADD):
    """`body` is a loop, from address 0x10."""
    texts = [before, *body, "@P1 BRA 0x10", "EXIT"]
    lines = [f"  /*{16 * i:04x}*/   {text} ;  /* 0x00000a */\n" for i, text in enumerate(texts)]
    return assess_gemm(parse_listing("Function : kernel\n" + "".join(lines))["kernel"])


def test_the_cost_is_the_loop_over_its_weights():
    assert assess([LOAD, CONVERT, CONVERT, MULTIPLY, ADD]) == (1.5, None)


def test_the_worst_of_several_formats_counts():
    first = [LOAD, CONVERT, CONVERT, MULTIPLY, "@P2 BRA 0x20"]
    second = [LOAD, CONVERT, MULTIPLY, ADD, "@P2 BRA 0x70"]
    assert assess([ADD, *first, *second, *[ADD] * 20]) == (2.5, None)


def test_a_wait_for_tma_counts_once():
    wait = ["SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2", "@!P0 BRA 0x20"]
    assert assess([LOAD, *wait, CONVERT, CONVERT, MULTIPLY, ADD]) == (2, None)


@pytest.mark.parametrize(
    ("body", "before", "problem"),
    [
        ([LOAD, MULTIPLY], CONVERT, "no hardware FP4 conversion"),
        ([LOAD, CONVERT], MULTIPLY, "no tensor-core instruction"),
        ([CONVERT, MULTIPLY], LOAD, "no 16-byte load"),
        (["LDGSTS.E.LTC128B.64 [R1], [R2]", CONVERT, MULTIPLY], ADD, "no 16-byte load"),
        (["LDS.128 R4, [R1]", CONVERT, MULTIPLY], ADD, "no 16-byte load"),
        ([LOAD, CONVERT, MULTIPLY, *[ADD] * 4], ADD, "4.00 instructions"),
        ([CONVERT, LOAD, "@P2 BRA 0x20", MULTIPLY], ADD, "a loop of unknown length"),
        ([LOAD, CONVERT, MULTIPLY, "CALL.REL.NOINC 0x900"], ADD, "a call"),
    ],
)
def test_a_poor_loop_is_refused(body, before, problem):
    assert problem in assess(body, before)[1]


@pytest.mark.parametrize(
    ("code", "is_right"),
    [
        ("LDC CCTL.E.PF2 ACQBULK PREEXIT LDG.E EXIT", True),
        ("LDC LDG.E EXIT", False),
        ("ACQBULK LDG.E EXIT", False),
        ("PREEXIT ACQBULK EXIT", False),
        *((f"{early} ACQBULK PREEXIT", False) for early in ("LDG.E", "STG.E", "UTMALDG", "EXIT")),
    ],
)
def test_a_kernel_must_wait_before_it_touches_memory(code, is_right):
    instructions = [Instruction(*pair) for pair in enumerate(code.split())]
    assert (assess_wait(instructions) is None) == is_right


def test_frames_are_read_for_each_target():
    usage = "".join(
        f"arch = {target}\n Function kernel:\n  REG:72 STACK:{stack} SHARED:1024 LOCAL:0\n"
        for target, stack in (("sm_87", 24), ("sm_110a", 0))
    )
    assert parse_frames(usage) == [("sm_87", "kernel", 24), ("sm_110a", "kernel", 0)]
