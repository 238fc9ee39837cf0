"""Sums of floats whose error does not grow with their length, by Kahan's compensation."""

from sdgraph.kernels.codegen.wgsl_functions import define

#: The most terms that are added to one total plainly. With what teams and parts add after them, no
#: sum is rounded more than 64 times in a row, which is the bound that the manual states.
PLAIN_TERMS = 32

define("""
    // total.x is the sum so far, and total.y is what rounding has left out of it.
    fn add_compensated(total: vec2<f32>, x: f32) -> vec2<f32> {
        let term = round_f32(x + total.y);
        let sum = round_f32(total.x + term);
        let lost = term - round_f32(sum - total.x);
        return vec2(sum, select(0.0, lost, is_finite(lost)));
    }
""")
