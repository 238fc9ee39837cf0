import gc

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.kernels

AFFINE = """
struct Settings { scale: f32, shift: f32 }
@group(0) @binding(0) var<storage, read> source: array<f32>;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<uniform> settings: Settings;

const SIZE = 4u * 8u;  // not @workgroup_size(256)
@compute @workgroup_size(SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < arrayLength(&result)) {
        result[id.x] = source[id.x] * settings.scale + settings.shift;
    }
}
"""
DATA = np.arange(70, dtype=np.float32)


@pytest.fixture
def dev():
    return sd.Device("wgpu")


@pytest.fixture
def affine(dev):
    kernel = dev.kernel(AFFINE, name="affine")

    def dispatch(ctx, source, result, scale=1, shift=1):
        ctx.dispatch(kernel, [source, result, np.float32([scale, shift])], threads=result.size)

    dispatch.kernel = kernel
    return dispatch


@pytest.fixture
def a(dev):
    return dev.array(DATA)


@pytest.fixture
def b(dev):
    return dev.zeros(DATA.shape)


@pytest.mark.parametrize("auto", [False, True])
def test_two_hundred_dependent_dispatches_are_one_submission(dev, affine, a, b, auto):
    before = dev.stats
    with dev.context(auto_barriers=auto) as ctx:
        for _ in range(200):
            affine(ctx, a, b)
            if not auto:
                ctx.barrier(a, b)
            a, b = b, a
        assert dev.stats.submits == before.submits
    after = dev.stats
    assert after.submits - before.submits == 1
    assert after.dispatches - before.dispatches == 200
    assert after.bytes_downloaded == before.bytes_downloaded
    assert ctx.barriers == 200 - auto
    np.testing.assert_array_equal(a.numpy(), DATA + 200)


def test_independent_dispatches_need_no_barrier_and_each_keeps_its_uniform(dev, affine, a):
    results, settings = [dev.zeros(70) for _ in range(5)], np.float32([0, 0])
    with dev.context(auto_barriers=True) as ctx:
        for result in results:
            settings += [1, 10]
            ctx.dispatch(affine.kernel, [a, result, settings], workgroups=(3, 1, 1))
    assert ctx.barriers == 0
    for n, result in enumerate(results, 1):
        np.testing.assert_array_equal(result.numpy(), DATA * n + 10 * n)


@pytest.mark.parametrize(
    ("second", "hazard"),
    [("bc", "read-after-write"), ("ca", "write-after-read"), ("cb", "write-after-write")],
)
def test_a_missing_barrier_names_both_dispatches_and_the_array(dev, affine, a, b, second, hazard):
    arrays = {"a": a, "b": b, "c": dev.zeros(70)}
    message = f"dispatch 2 of affine.*{hazard}.*dispatch 1 of affine.*float32 .70,.*'result'"
    with pytest.raises(sd.HazardError, match=message), dev.context() as ctx:
        affine(ctx, a, b)
        affine(ctx, *map(arrays.get, second))


def test_a_barrier_covers_only_its_arrays_and_a_refused_call_leaves_no_trace(dev, affine, a, b):
    with dev.context() as ctx:
        affine(ctx, a, b)
        ctx.barrier(b)
        with pytest.raises(sd.HazardError, match="write-after-read"):
            affine(ctx, b, a, scale=100)
        with pytest.raises(sd.HazardError, match="fill 2"):
            ctx.fill(a, 0)
        with pytest.raises(sd.HazardError, match="copy 2"):
            ctx.copy(b, a)
        ctx.barrier()
        affine(ctx, b, a)
    np.testing.assert_array_equal(a.numpy(), DATA + 2)


def test_an_exception_submits_and_changes_nothing(g, dev, affine, a, b):
    count = g.state("count", ())
    step = sd.Executor(count + 1, updates={count: count + 1})
    before = dev.stats
    with pytest.raises(ZeroDivisionError), dev.context() as ctx:
        affine(ctx, a, b)
        result = ctx.run(step)
        raise ZeroDivisionError
    assert (dev.stats.submits, dev.stats.dispatches) == (before.submits, before.dispatches)
    assert not b.numpy().any()
    assert count.value == 0
    with pytest.raises(sd.HazardError, match="has not been submitted"):
        result.numpy()
    assert step.run() == 1


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", -np.inf),
        ("float16", 0.1),
        ("int32", -7),
        ("int64", 2**40 + 3),
        ("uint8", 255),
        ("bool", True),
    ],
)
def test_fill_and_copy_of_every_dtype(dev, dtype, value):
    for shape in [(), (0, 2), (3, 101)]:
        first, second = dev.zeros(shape, dtype), dev.zeros(shape, dtype)
        with dev.context(auto_barriers=True) as ctx:
            ctx.fill(first, value)
            ctx.copy(first, second)
            ctx.fill(first, False)
        np.testing.assert_array_equal(second.numpy(), np.full(shape, value, dtype), strict=True)
        assert not first.numpy().any()


def test_a_large_fill_goes_in_parts(dev, monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.contexts.context._FILL_BYTES", 1024)
    array = dev.zeros(700, "int64")
    with dev.context() as ctx:
        ctx.fill(array, -(2**33))
    assert (array.numpy() == -(2**33)).all()


def test_runs_keep_their_own_feeds_and_see_earlier_updates(g, dev, affine, b):
    x, total = g.placeholder("x", ("n",)), g.state("total", ())
    step = sd.Executor({"y": x + total}, updates={total: total + sd.sum(x)})
    data, submits = np.ones(70, np.float32), dev.stats.submits
    with dev.context() as ctx:
        first = ctx.run(step, {x: data})["y"]
        data *= 2
        second = ctx.run(step, {x: data})["y"]
        shorter = ctx.run(step, {x: [1.0, 2.0]})["y"]
        with pytest.raises(sd.HazardError, match=r"read-after-write hazard with run 2"):
            affine(ctx, second, b)
        ctx.barrier(second)
        affine(ctx, second, b)
        with pytest.raises(sd.HazardError, match="feed 'x'"):
            ctx.run(step, {x: b})
        ctx.barrier(b)
        last = ctx.run(step, {x: b})["y"]
    assert dev.stats.submits == submits + 1
    found = [y.numpy()[-1] for y in (first, second, shorter, b, last)]
    assert found == [1, 2 + 70, 2 + 210, 73, 73 + 213]
    assert total.value == 213 + 70 * 73


def test_a_failed_check_is_raised_by_whatever_was_computed_from_it(g, dev, affine, b):
    index = g.placeholder("index", (70,), "int32")
    lookup = sd.Executor(sd.take(g.constant(DATA), index))
    with dev.context(auto_barriers=True) as ctx:
        affine(ctx, ctx.run(lookup, {index: np.full(70, 99)}), b)
    with pytest.raises(IndexError, match="take"):
        b.numpy()


def test_stale_data_is_never_read(g, dev, affine, a, b):
    x, w = g.placeholder("x", (70,), "float16"), g.parameter("w", ())
    other = sd.Executor(x + w)
    with dev.context() as ctx:
        affine(ctx, a, b)
        ctx.barrier()
        for read in (b.numpy, lambda: other.run({x: b}), lambda: ctx.run(other, {x: b})):
            with pytest.raises(sd.Error, match="has not been submitted"):
                read()
    with pytest.raises(sd.HazardError, match=r"w.*was changed"), dev.context() as ctx:
        ctx.run(other, {x: b})
        w.value = 3


def test_arrays_live_until_the_submission_and_no_longer(dev, affine, b):
    gc.collect()
    live = dev.stats.live_bytes
    with dev.context() as ctx:
        affine(ctx, dev.array(DATA), b)
        gc.collect()
    np.testing.assert_array_equal(b.numpy(), DATA + 1)
    gc.collect()
    assert dev.stats.live_bytes == live


def test_threads_in_two_dimensions_and_one_array_read_twice(dev):
    outer = dev.kernel("""
        @group(0) @binding(0) var<storage> rows: array<i32>;
        @group(0) @binding(1) var<storage> columns: array<i32>;
        @group(0) @binding(2) var<storage, read_write> table: array<i32>;
        @group(0) @binding(3) var<uniform> n: u32;
        @compute @workgroup_size(4, 2)
        fn main(@builtin(global_invocation_id) id: vec3<u32>) {
            if (all(id.xy < vec2(n))) { table[id.y * n + id.x] = rows[id.y] * columns[id.x]; }
        }
    """)
    for n in (0, 7):
        x, table = dev.array(np.arange(n)), dev.zeros((n, n), "int32")
        with dev.context() as ctx:
            ctx.dispatch(outer, [x, x, table, np.uint32(n)], threads=(n, n))
        np.testing.assert_array_equal(table.numpy(), np.outer(range(n), range(n)))


def test_bad_calls_are_refused_as_they_are_made(g, dev, affine, a, b):
    kernel, one, other = affine.kernel, np.float32([1, 1]), sd.Device("wgpu", limits="portable")
    integers, submits = dev.zeros(70, "int32"), dev.stats.submits
    with dev.context() as ctx:
        for error, message, bindings, size in [
            (sd.ConfigError, "3 bindings", [a, b], {"threads": 1}),
            (sd.ConfigError, "either", [a, b, one], {}),
            (sd.ConfigError, "either", [a, b, one], {"threads": 1, "workgroups": 1}),
            (sd.ConfigError, "threads", [a, b, one], {"threads": -1}),
            (sd.LimitError, "each axis", [a, b, one], {"threads": 2**40}),
            (sd.HazardError, "is both", [a, a, one], {"threads": 1}),
            (sd.ConfigError, "DeviceArray", [DATA, b, one], {"threads": 1}),
            (sd.DTypeError, "np.float32", [a, b, 1.0], {"threads": 1}),
            (sd.DTypeError, "float64", [a, b, np.ones(2)], {"threads": 1}),
            (sd.DTypeError, "int64", [a, b, np.int64([1, 1])], {"threads": 1}),
            (sd.DTypeError, "its array is int32", [integers, b, one], {"threads": 1}),
            (sd.DeviceError, "belongs to", [other.array(DATA), b, one], {"threads": 1}),
        ]:
            with pytest.raises(error, match=message):
                ctx.dispatch(kernel, bindings, **size)
        with pytest.raises(sd.ShapeError):
            ctx.copy(a, dev.zeros(71))
        with pytest.raises(sd.DTypeError):
            ctx.fill(integers, 0.5)
        with pytest.raises(sd.DeviceError, match="executor"):
            ctx.run(sd.Executor(g.constant(1.0), device="numpy"))
    assert dev.stats.submits == submits
    with pytest.raises(sd.ConfigError, match="inside"):
        ctx.fill(a, 0)


def test_bad_shaders_leave_the_device_working(dev, affine, a, b):
    with pytest.raises(sd.DeviceError, match=r"(?s)broken.*wgsl:11:.*nonsense"):
        dev.kernel(AFFINE.replace("settings.shift", "nonsense"), name="broken")
    with pytest.raises(sd.ConfigError, match="0, 1, 2"):
        dev.kernel(AFFINE.replace("binding(2)", "binding(3)"))
    with pytest.raises(sd.DeviceError, match="NumPy"):
        sd.Device("numpy").kernel(AFFINE)
    wide = dev.kernel(AFFINE.replace("shift: f32", "shift: f32, more: mat4x4<f32>"))
    with pytest.raises(sd.DeviceError), dev.context() as ctx:
        ctx.dispatch(wide, [a, b, np.float32([1, 1])], threads=70)
    assert not b.numpy().any()
    with dev.context() as ctx:
        affine(ctx, a, b)
    np.testing.assert_array_equal(b.numpy(), DATA + 1)


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("f32", np.int32(2)),
        ("f32", np.float16(2)),
        ("vec2f", np.int32([1, 2])),
        ("i32", np.float32(2)),
    ],
)
def test_a_uniform_of_another_kind_of_number_is_refused(dev, declared, value):
    kernel = dev.kernel(f"""
        @group(0) @binding(0) var<uniform> rate: {declared};
        @compute @workgroup_size(1) fn main() {{ _ = rate; }}
    """)
    with (
        dev.context() as ctx,
        pytest.raises(sd.DTypeError, match=f"{declared}, but .*{value.dtype}"),
    ):
        ctx.dispatch(kernel, [value], threads=1)
