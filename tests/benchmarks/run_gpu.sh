#!/usr/bin/env bash
# Everything that needs a GPU, in one call: the CUDA tests, the kernel comparison, and the benchmark with a profile.
# Usage: tests/benchmarks/run_gpu.sh REQUESTS.json [SHAPE ...]
cd "$(dirname "$0")/../.."
requests=$1
shift
status=0
python -m pytest -q tests/gpu tests/unit/models tests/integration/models/test_kernels.py || status=1
python -m tests.benchmarks.gpu_kernels --requests "$requests" || status=1
python -m tests.benchmarks.gpu --profile --requests "$requests" "$@" || status=1
exit $status
