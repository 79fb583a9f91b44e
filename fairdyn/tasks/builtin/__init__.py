"""Public benchmarks, one module each. A `Benchmark` subclass with a `source` is registered under its `kind`."""
