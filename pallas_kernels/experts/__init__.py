"""The matmul of a mixture of experts: each run of rows meets its own matrix."""
