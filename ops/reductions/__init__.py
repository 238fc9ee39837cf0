"""The ops that work along an axis: sums, statistics, running totals and sorting."""
