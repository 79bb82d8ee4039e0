"""The emulator on hand-written assembly: parsing, control flow, single instructions, and what it must refuse."""

import numpy as np
import pytest
import torch

from tests.emulator import assembly, formats
from tests.emulator.assembly import HIGH, VCC, Chip, Operand
from tests.emulator.faults import Fault, OutOfBounds, Race, Unknown
from tests.emulator.isa.addressing import PRIVATE
from tests.emulator.memory import Lds, Tensors
from tests.emulator.program import Program
from tests.emulator.waves import Waves


def run(text, arch="gfx1100", groups=1, waves=1, tensor=None, **registers):
    """Lines are separated by ";". v0 is the thread's number in its group, and s[0:1] the tensor's address."""
    chip, memory = Chip(arch), Tensors()
    w = Waves(chip, groups, waves, memory, lds_bytes=1024, scratch_bytes=16)
    w.v[0] = np.arange(w.v[0].size).reshape(w.shape) % (waves * chip.lanes)
    if tensor is not None:
        w.s[:, 1], w.s[:, 0] = divmod(memory.add("x", tensor), 2**32)
    for name, values in registers.items():
        values = np.asarray(values)
        bits = values.astype(np.float32).view(np.uint32) if values.dtype.kind == "f" else values.astype(np.uint32)
        (w.v if name[0] == "v" else w.s.T)[int(name[1:])] = bits
    Program(text.replace(";", "\n") + "\ns_endpgm", chip).run(w, most_blocks=1000)
    return w


def bits(x):
    return int(np.float32(x).view(np.uint32))


@pytest.mark.parametrize(
    ("word", "meaning"),
    [
        ("v[4:7]", Operand("v", 4, 4)),
        ("a3", Operand("v", 259)),
        ("-|v2.h|", Operand("v", 2, part=HIGH, negated=True, absolute=True)),
        ("sext(s9)", Operand("s", 9, extended=True)),
        ("vcc_hi", Operand("s", VCC + 1)),
        ("-0.5", Operand(None, value=-0.5)),
        ("0xff", Operand(None, value=255)),
        ("offen", None),
    ],
)
def test_operands(word, meaning):
    assert assembly.operand(word) == meaning


def test_a_far_branch_is_a_branch():
    far = "s_getpc_b64 s[4:5];.Lpost_getpc0:;s_add_u32 s4, s4, (.LBB0_1-.Lpost_getpc0)&4294967295;s_setpc_b64 s[4:5]"
    assert run(f"s_mov_b32 s2, 1;{far};s_mov_b32 s2, 2;.LBB0_1:").s[0, 2] == 1


@pytest.mark.parametrize(
    "text",
    [
        "v_frobnicate_b32 v1, v0",
        "v_add_f32 v1, v0, v0 glc",
        "ds_load_b32 v1, v0 gds",
        "buffer_load_b32 v1, v0, s[0:3], 0 idxen",
        "v_cmp_maybe_f32 vcc_lo, v0, v0",
        "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], 0 blgp:1",
        "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1",
        "v_add_f32 v1, src_scc, v0",
    ],
)
def test_what_has_no_model_raises(text):
    with pytest.raises(Unknown, match=text.split()[0]):
        run(text)


def test_registers_the_lds_and_scratch_start_as_nan():
    w = run("v_add_f32 v1, 0, v9;v_add_f32 v2, 0, s9;ds_load_b32 v3, v0;scratch_load_b32 v4, off, off", "gfx942")
    assert np.isnan(w.v[1:5].view(np.float32)).all()


@pytest.mark.parametrize(
    ("line", "a", "b", "result"),
    [
        ("v_sub_nc_u32 v3, v1, v2 clamp", 1, 2, 0),
        ("v_bfe_i32 v3, v1, 4, v2", 0xF0, 4, 0xFFFFFFFF),
        ("v_bfe_u32 v3, v1, 4, v2", 0xF0, 0, 0),
        ("v_mul_hi_u32 v3, v1, v2", 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFE),
        ("v_mul_i32_i24 v3, v1, v2", 0x01FFFFFF, 3, 0xFFFFFFFD),
        ("v_lshlrev_b32 v3, v1, v2", 33, 1, 2),
        ("v_perm_b32 v3, v1, v2, 0x0c080700", 0xAA000000, 0x000080BB, 0x00FFAABB),
        ("v_clz_i32_u32 v3, v1", 0x00010000, 0, 15),
        ("v_max_f32 v3, v1, v2", np.nan, 2.0, bits(2)),
        ("v_add_f32 v3, -|v1|, v2 mul:2", 3.0, 1.0, bits(-4)),
        ("v_fma_f32 v3, v1, v1, v2", 1 + 2.0**-12, -1.0, bits(2.0**-11 + 2.0**-24)),
        ("v_exp_f32 v3, v1", -130.0, 0, 0),
        ("v_cvt_i32_f32 v3, v1", 1e20, 0, 0x7FFFFFFF),
        ("v_cvt_f16_f32 v3.h, v1", 1.0, 0, 0x3C00FFFF),
        ("v_cvt_pk_rtz_f16_f32 v3, v1, v2", 1.0009, 1e9, 0x7BFF3C00),
        ("v_pk_add_f16 v3, v1, v2 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[0,1]", 0x40003C00, 0x3C00, 0x00004200),
        ("v_or_b32_sdwa v3, v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1", 0x1200, 0x100, 0x01120000),
        ("v_cmp_class_f32 vcc_lo, v1, 4;v_cndmask_b32 v3, 0, v2, vcc_lo", -np.inf, 5, 5),
        ("v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v3, v1", 7, 8, 7),
        ("v_add_co_u32 v3, s4, v1, v2;v_add_co_ci_u32 v3, null, 0, v3, s4", 0xFFFFFFFF, 3, 3),
    ],
)
def test_one_instruction(line, a, b, result):
    assert (run(line, v1=a, v2=b).v[3] == result).all()


@pytest.mark.parametrize(("arch", "result"), [("gfx1100", 0xFFFF0003), ("gfx942", 3)])
def test_a_16_bit_result_keeps_the_high_half_on_rdna(arch, result):
    assert (run("v_add_u16 v1, 1, 2", arch).v[1] == result).all()


def test_bfloat16_rounds_as_torch_does():
    x = torch.randint(-(2**31), 2**31, (10_000,), dtype=torch.int32)
    x = torch.cat([x, x & ~0x7FFF]).view(torch.float32)  # The second half is exact or a tie.
    ours = formats.from_bits(formats.to_bits(x.numpy(), "bf16"), "bf16")
    np.testing.assert_array_equal(ours, x.bfloat16().float().numpy())


def test_waves_take_their_own_branches_and_lanes_their_own_exec():
    loop = "s_mov_b32 s3, 0;.L1:;s_add_i32 s3, s3, s2;s_sub_i32 s2, s2, 1;s_cmp_gt_i32 s2, 0;s_cbranch_scc1 .L1"
    some = "v_mov_b32 v1, 0;v_cmp_gt_u32 vcc_lo, 40, v0;s_and_saveexec_b32 s4, vcc_lo;v_mov_b32 v1, s3"
    w = run(f"{loop};{some};s_or_b32 exec_lo, exec_lo, s4;v_add_u32 v1, 1, v1", waves=3, s2=[4, 1, 9])
    assert w.s[:, 3].tolist() == [10, 1, 45]
    assert w.v[1].ravel().tolist() == [11] * 32 + [2] * 8 + [1] * 56


def test_an_endless_loop_raises():
    with pytest.raises(Fault, match="has not ended"):
        run(".L1:;s_branch .L1")


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("v_mov_b32_dpp v1, v0 row_shr:2 bound_ctrl:1", lambda n: n - 2 if n % 16 >= 2 else 0),
        ("v_mov_b32_dpp v1, v0 quad_perm:[1,0,3,2] bank_mask:0x1", lambda n: n ^ 1 if n % 16 < 4 else 99),
        ("v_permlanex16_b32 v1, v0, 0x76543210, 0xfedcba98", lambda n: n ^ 16),
        ('ds_swizzle_b32 v1, v0 offset:swizzle(BITMASK_PERM,"0pp1i")', lambda n: n & 12 | 2 | ~n & 1),
        ("v_mul_u32_u24 v2, 12, v0;ds_bpermute_b32 v1, v2, v0", lambda n: 3 * n % 32),
        ("v_mul_u32_u24 v2, 12, v0;ds_permute_b32 v1, v2, v0", lambda n: 11 * n % 32),
        ("v_readlane_b32 s2, v0, 5;s_mov_b32 exec_lo, 0;v_writelane_b32 v1, s2, 7", lambda n: 5 if n == 7 else 99),
    ],
)
def test_lanes(line, source):
    assert run(line, v1=99).v[1, 0].tolist() == [source(n) for n in range(32)]


def test_wmma_on_rdna3_wants_its_operands_in_both_halves():
    with pytest.raises(Fault, match="both halves"):
        run("v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0")


@pytest.mark.parametrize(("arch", "total"), [("gfx90a", 0), ("gfx942", 16 * 2.0**-24)])
def test_mfma_on_cdna2_flushes_denormals(arch, total):
    w = run(
        "v_mfma_f32_16x16x16f16 v[8:11], v[2:3], v[4:5], 0", arch, v2=0x10001, v3=0x10001, v4=0x3C003C00, v5=0x3C003C00
    )
    assert (w.v[8:12].view(np.float32) == total).all()


LOAD = "v_lshlrev_b32 v1, 2, v0;global_load_b32 v2, v1, s[0:1] offset:{}"


def test_a_view_may_be_read_to_its_end_and_no_further_though_its_storage_goes_on():
    x = torch.arange(64, dtype=torch.int32)[8:40]
    assert run(LOAD.format(0), tensor=x).v[2, 0].tolist() == x.tolist()
    for offset in (-1, 1):
        with pytest.raises(OutOfBounds, match="of x, which has 128"):
            run(LOAD.format(offset), tensor=x)


def test_a_null_pointer_may_be_held_but_not_followed():
    assert (run(f"s_mov_b32 exec_lo, 0;{LOAD.format(0)}", tensor=torch.empty(0)).s[0, :2] == 0).all()
    with pytest.raises(OutOfBounds, match="null pointer"):
        run(LOAD.format(0), tensor=torch.empty(0))


def test_past_its_limit_a_buffer_gives_zeros_and_takes_nothing():
    x = torch.ones(4, dtype=torch.int32)
    access = "v_lshlrev_b32 v1, 2, v0;buffer_load_b32 v2, v1, s[0:3], 0 offen;buffer_store_b32 v0, v1, s[0:3], 0 offen"
    assert run(access, tensor=x, s2=12, s3=0).v[2, 0].tolist() == [1] * 3 + [0] * 29
    assert x.tolist() == [0, 1, 2, 1]
    with pytest.raises(OutOfBounds):
        run(access, tensor=x, s2=20, s3=0)


def test_each_lane_spills_to_its_own_scratch():
    spill = "buffer_store_dword v0, off, s[0:3], s4 offset:4;scratch_load_dword v1, off, off offset:12"
    w = run(spill, "gfx90a", waves=2, s3=PRIVATE, s4=8 * 64)
    assert (w.v[1] == w.v[0]).all()


@pytest.mark.parametrize("line", ["scratch_store_b32 off, v0, off offset:13", "ds_load_b64 v[2:3], v0 offset:1000"])
def test_scratch_and_the_lds_have_bounds(line):
    with pytest.raises(OutOfBounds):
        run(line)


def test_a_compare_and_swap_loop_counts_every_lane():
    x = torch.zeros(1, dtype=torch.int32)
    attempt = "v_add_u32 v2, 1, v3;global_atomic_cmpswap_b32 v4, v1, v[2:3], s[0:1] glc;v_cmp_eq_u32 vcc_lo, v4, v3"
    again = "v_mov_b32 v3, v4;s_and_not1_b32 exec_lo, exec_lo, vcc_lo;s_cbranch_execnz .L1"
    run(f".L1:;{attempt};{again}", groups=2, waves=2, tensor=x, v1=0, v3=0)
    assert x.item() == 128


OWN, OTHER = "v_lshlrev_b32 v1, 2, v0", "v_xor_b32 v2, 128, v1"  # addresses of this wave's words, and of the other's


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("ds_store_b32 v1, v0", "ds_load_u8 v3, v2 offset:3", "reads .* wrote"),
        ("ds_load_b32 v3, v2", "ds_store_b16 v1, v0", "writes .* read"),
        ("ds_store_b32 v1, v0", "ds_store_b32 v2, v0", "writes .* wrote"),
    ],
)
def test_waves_that_share_a_byte_need_a_barrier(first, second, words):
    run(f"{OWN};{OTHER};{first};s_barrier;{second}", groups=2, waves=2)
    with pytest.raises(Race, match=words):
        run(f"{OWN};{OTHER};s_barrier;{first};{second};s_barrier", groups=2, waves=2)


def test_waves_may_write_one_byte_together_only_if_they_agree():
    assert (run("ds_store_b32 v1, v2;ds_load_b32 v3, v1", waves=2, v1=0, v2=7).v[3] == 7).all()
    with pytest.raises(Race):
        run("ds_store_b32 v1, v2", waves=2, v1=0, v2=[[7], [8]])


def test_a_barrier_wants_every_lane():
    with pytest.raises(Race, match="without some of its lanes"):
        run("v_cmpx_ne_u32 0, v0;s_barrier")


def test_a_wave_waits_at_a_barrier_for_one_that_comes_by_another_path():
    early, late = "s_barrier;ds_load_b32 v3, v1;s_endpgm", "ds_store_b32 v1, v2;s_barrier"
    w = run(f"s_cmp_eq_u32 s2, 1;s_cbranch_scc1 .L1;{early};.L1:;{late}", waves=2, s2=[0, 1], v1=0, v2=7)
    assert (w.v[3, 0] == 7).all()


@pytest.mark.parametrize("seed", range(5))
def test_races_are_those_that_comparing_every_pair_of_accesses_finds(seed):
    draw, found = np.random.default_rng(seed), []
    for _ in range(40):
        lds, history, racy = Lds(2, 3, 24), [], False
        for value in range(12):
            if draw.random() < 0.25:
                lds.barrier(met := draw.random(2) < 0.5)
                history = [x for x in history if not met[x[0] // 3]]
            writes, size = draw.random() < 0.3, int(draw.choice([1, 2, 4]))
            addresses, on = draw.integers(21, size=(6, 1)), draw.random((6, 1)) < 0.3
            for wave in on[:, 0].nonzero()[0]:
                touched = set(range(addresses[wave, 0], addresses[wave, 0] + size))
                peers = [x for x in history if x[0] != wave and x[0] // 3 == wave // 3]
                racy |= any(touched & theirs and (writes or wrote) for _, theirs, wrote in peers)
                history.append((wave, touched, writes))
            distinct = (6 * value + on.nonzero()[0][:, None]).astype(np.uint8).repeat(size, 1)
            try:
                lds.store(addresses, on, distinct) if writes else lds.load(addresses, on, size)
            except Race:
                assert racy
                break
            assert not racy
        found.append(racy)
    assert any(found)
    assert not all(found)
