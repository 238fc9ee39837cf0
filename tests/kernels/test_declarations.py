import pytest

from sdgraph.kernels.parse_user_wgsl import read_declarations


def test_bindings_are_read_however_they_are_laid_out():
    buffers = read_declarations("""
        // @group(0) @binding(7) var<storage> commented: array<f32>; /*
        /* nested /* @group(0) @binding(8) var<storage> inner: u32; */ // still a comment
           @group(0) @binding(9) var<storage> outer: u32; */
        const FIRST = 0;
        struct Settings { rate: f32, count: u32 }
        @binding(FIRST + 2) @group(0) var<uniform> settings: Settings;
        @group( 0 )
        @binding(1u) var < storage , read_write > out : array< vec4<f32> >;
        @group(0) @binding(FIRST) var<storage /* , read_write */> x: array<i32>;
        var<workgroup> tile: array<f32, 64>;
    """).buffers
    assert buffers == [
        (0, 0, "x", "read", "array<i32>"),
        (0, 1, "out", "read_write", "array<vec4<f32>>"),
        (0, 2, "settings", "uniform", "Settings"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@compute @workgroup_size(64)", (64, 1, 1)),
        ("@workgroup_size(8u, 0x4i, 2,) @compute", (8, 4, 2)),
        ("const N32: u32 = 4u * (1 + 3); @compute @workgroup_size(N32, (N32 / 8))", (16, 2, 1)),
        ("override SIZE = 1u << 5u; @compute @workgroup_size(u32(SIZE))", (32, 1, 1)),
        ("const S = vec2<u32>(8, 4); @compute @workgroup_size(S.x, min(S.y, 2))", (8, 2, 1)),
        ("const N = 8; fn f() { let a = 1; const N = 2; } @compute @workgroup_size(N)", (8, 1, 1)),
        ("@compute @workgroup_size(2) fn main2() {} @compute @workgroup_size(4)", (4, 1, 1)),
        ("// @workgroup_size(2)\n@compute @workgroup_size(4)", (4, 1, 1)),
        ("@compute @workgroup_size(countOneBits(255u))", None),
        ("const A = A; @compute @workgroup_size(A)", None),
    ],
)
def test_the_workgroup_size_is_that_of_main(text, expected):
    source = text + "\nfn main(@builtin(global_invocation_id) id: vec3<u32>) { return; }"
    assert read_declarations(source).workgroup_size == expected
