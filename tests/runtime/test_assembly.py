"""Reading loops and matrix instructions from text."""

from warpwave.runtime import assembly

AMD = """
kernel:
\ts_load_b64 s[0:1], s[0:1], 0x0
.LBB0_1:                                ; %latch
                                        ;   in Loop: Header=BB0_2 Depth=1
\ts_add_i32 s2, s2, 1
.LBB0_2:                                ; =>This Loop Header: Depth=1
                                        ;     Child Loop BB0_3 Depth 2
\tv_mov_b32_e32 v0, 0
.LBB0_3:                                ;   Parent Loop BB0_2 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
\t.loc\t1 14 0
\tscratch_load_b32 v1, off, off
\tv_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]
; %bb.4:                                ;   in Loop: Header=BB0_3 Depth=2
\ts_cbranch_scc1 .LBB0_3
; %bb.5:                                ;   in Loop: Header=BB0_2 Depth=1
\ts_cbranch_scc1 .LBB0_1
; %bb.6:
\ts_endpgm
"""
SASS = """
        /*0000*/                   MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/                   SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
        /*0020*/              @!P0 BRA `(.L_x_2) ;
.L_x_1:
        /*0030*/                   HGMMA.64x128x16.F32 R24, gdesc[UR4], R24 ;
        /*0040*/                   BRA `(.L_x_0) ;
        /*0050*/                   EXIT ;
.L_x_2:
        /*0060*/                   SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
        /*0070*/              @!P0 BRA `(.L_x_2) ;
        /*0080*/                   BRA `(.L_x_1) ;
"""


def test_an_amd_loop_has_its_own_blocks_wherever_they_lie_and_not_those_of_inner_loops():
    assert assembly.amd_loops(AMD) == [
        ["s_add_i32", "v_mov_b32_e32", "s_cbranch_scc1"],
        ["scratch_load_b32", "v_wmma_f32_16x16x16_f16", "s_cbranch_scc1"],
    ]


def test_the_return_from_a_retried_wait_closes_no_sass_loop():
    wait = "SYNCS.PHASECHK.TRANS64.TRYWAIT"
    assert assembly.sass_loops(SASS) == [[wait, "BRA", "HGMMA.64x128x16.F32", "BRA"], [wait, "BRA"]]


def test_a_sass_loop_around_one_that_multiplies_is_left_out():
    lines = [".L_x_0:", "UTCHMMA", ".L_x_1:", "UTCHMMA", "@P0 BRA `(.L_x_1)", "UTCHMMA", "@P1 BRA `(.L_x_0)"]
    text = "\n".join(x if x.startswith(".") else f"  /*0000*/  {x} ;" for x in lines)
    assert assembly.sass_loops(text) == [["UTCHMMA", "BRA"]]


def test_matrix_instructions_are_named_and_their_flops_counted():
    codes = ["v_mfma_f32_32x32x8bf16_1k", "v_fma_f32", *["v_wmma_f32_16x16x16_bf16"] * 2]
    assert assembly.commonest_matrix(codes) == "v_wmma_f32_16x16x16_bf16"
    assert assembly.commonest_matrix(["v_dot2c_f32_f16", "FFMA"]) is None
    assert assembly.matrix_flops(codes) == 2 * (32 * 32 * 8 + 2 * 16**3)
