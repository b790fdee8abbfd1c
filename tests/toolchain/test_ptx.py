from pallasbench.toolchain.ptx import Build, Kernel, Launch

PTX = """
ld.global.nc.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1];
@%p1 ld.global.L1::evict_last.v2.b64 {%rd2, %rd3}, [%rd1];
ld.global.b16 %rs1, [%rd1];
ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r5];
ld.v2.b16 {%rs1, %rs2}, [%rd1];
ld.param::entry.b64 %rd1, [param_0];
st.local.b32 [%rd1], %r1;
stmatrix.sync.aligned.m8n8.x4.b16 [%rd1], {%r1, %r2, %r3, %r4};
tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r2];
st.global.v2.f32 [%rd1], {%f1, %f2};
// mma.sync in a comment
cp.async.cg.shared.global [%r1], [%rd1], 16;
"""
LOG = "12 bytes spill stores, 16 bytes spill loads\nUsed 40 registers, 64 bytes smem"
SERIALIZED = (
    "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to"
)


def test_instructions_are_counted_by_kind_and_width():
    found = Build([Kernel(PTX, LOG)], "").instructions
    assert found == {"load_16B": 2, "load_2B": 1, "load_4B": 1, "store_8B": 1, "cp_async": 1}


def test_resources_are_the_most_that_any_kernel_takes():
    build = Build([Kernel(PTX, LOG), Kernel(PTX, f"{SERIALIZED}\nUsed 168 registers", 2048)], "")
    assert (build.registers, build.spill_bytes, build.smem_bytes) == (168, 12, 2048)
    assert build.wgmma_serialized


def test_what_is_not_known_is_not_zero():
    unseen = Build([Kernel(".extern .shared .b8 smem[];", LOG)], context=None)
    assert (unseen.smem_bytes, unseen.fingerprint) == (None, None)
    unassembled = Build([Kernel(PTX, "")], "")
    assert (unassembled.registers, unassembled.spill_bytes, unassembled.smem_bytes) == (None,) * 3


def test_the_geometry_is_that_of_the_launch_with_the_most_blocks():
    build = Build([], "", [Launch(8, 384), Launch(4096, 128)])
    assert (build.blocks, build.threads) == (4096, 128)
