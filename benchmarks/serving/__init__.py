"""The server's benchmarks, on a CPU."""
