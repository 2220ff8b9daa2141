#!/usr/bin/env bash
# Builds the fuzzers with Clang's sanitizers, and runs each. `./run fuzz` installs the tools and
# calls this. Arguments go to libFuzzer, and override those below.
set -euo pipefail
cd "$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")"

# The flags of the environment are meant for GCC.
[[ -f build-fuzz/build.ninja ]] || CFLAGS='' CXXFLAGS='' \
  cmake -S . -B build-fuzz -G Ninja -DTERND_FUZZ=ON -DTERND_CUDA=OFF -DTERND_TESTS=OFF \
  -DCMAKE_PREFIX_PATH="$CONDA_PREFIX" -DCMAKE_CXX_COMPILER="$(command -v clang++-22)" \
  -DCMAKE_CXX_FLAGS="--gcc-toolchain=$CONDA_PREFIX --sysroot=$CONDA_BUILD_SYSROOT"
cmake --build build-fuzz --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target ternd_checkpoint_fuzzer ternd_weight_fuzzer

python -m tests.fuzz.seeds build-fuzz/corpus/checkpoint
for name in checkpoint weight; do
  mkdir -p "build-fuzz/corpus/$name"
  "build-fuzz/bin/ternd_${name}_fuzzer" "build-fuzz/corpus/$name" -artifact_prefix=build-fuzz/ \
    -seed=1 -max_total_time=20 -timeout=10 -malloc_limit_mb=256 \
    -verbosity=0 -print_funcs=0 -print_final_stats=1 "$@"
done
