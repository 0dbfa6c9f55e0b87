import pytest

from gpu_report import blocks_on_a_processor
from sass import Function, main_loop
from sm90_report import faults, steps


def listing(*lines):
    return "\n".join(x if x.endswith(":") else f"        /*00a0*/   {x} ;" for x in lines)


def test_the_main_loop_is_the_one_with_the_most_arithmetic_of_its_own():
    text = listing(
        *(".L_x_0:", "LDG.E R1, [R2]", "IMAD R1, R1, R1, R1", "IMAD.WIDE R2, R1, R1, R2"),
        *(".L_x_1:", "FFMA R0, R1, R2, R0", "@!P1 FFMA R0, R1, R2, R0", "@P0 BRA `(.L_x_1)"),
        *("FFMA R0, R1, R2, R0", "@P2 BRA `(.L_x_2)", "@P0 BRA `(.L_x_0)", ".L_x_2:", "EXIT"),
        *("FFMA R0, R1, R2, R0",) * 5,
        "BRA `(.L_x_2)",
    )
    assert main_loop(text) == {"FFMA": 2, "BRA": 1}
    assert not main_loop(listing("EXIT", ".L_x_0:", "BRA `(.L_x_0)"))


@pytest.mark.parametrize(
    ("architecture", "registers", "threads", "kilobytes", "blocks"),
    [(90, 64, 1024, 44, 1), (90, 74, 256, 36, 3), (90, 116, 128, 54, 4), (86, 32, 256, 0, 6)],
)
def test_occupancy(architecture, registers, threads, kilobytes, blocks):
    assert blocks_on_a_processor(architecture, registers, threads, kilobytes << 10) == blocks


PIPELINE = (
    *(".L_x_0:", "HGMMA R0", ".L_x_1:", "HGMMA R0", "HGMMA R8", "WARPGROUP.DEPBAR.LE gsb0, 0x1"),
    *("@P0 BRA `(.L_x_2)", "FSEL R0", ".L_x_2:", "MUFU.EX2 R0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"),
    *("@P1 BRA `(.L_x_1)", "@P2 BRA `(.L_x_0)", "EXIT"),
    *(".L_x_3:", "LDGSTS [R0]", "BRA `(.L_x_3)"),
)


def test_a_step_is_the_shortest_way_around_an_innermost_loop():
    assert [len(step) for step in steps(listing(*PIPELINE), "HGMMA")] == [7]
    assert not list(faults(Function(168, 0, 0, listing(*PIPELINE))))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", ["WARPGROUP.DEPBAR.LE gsb0, 0x0"], "beside a product"),
        ("HGMMA R8", ["HGMMA R8", "R2UR UR4, R0"], "not uniform"),
        ("HGMMA R8", ["HGMMA R8", *["FADD R0"] * 600], "607 instructions"),
        ("LDGSTS [R0]", ["LDG R0"], "not found"),
    ],
)
def test_slow_hopper_code_is_reported(old, new, fault):
    lines = [line for x in PIPELINE for line in (new if x == old else [x])]
    (found,) = faults(Function(168, 0, 0, listing(*lines)))
    assert fault in found
