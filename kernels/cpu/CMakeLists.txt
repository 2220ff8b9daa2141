find_package(hwy CONFIG REQUIRED)

add_library(ternd_cpu STATIC
  attend.cc
  attend_few.cc
  attend_rules.cc
  conv_depthwise.cc
  conv_direct.cc
  conv_ends.cc
  conv_gather.cc
  conv_winograd.cc
  convolve.cc
  cpu_backend.cc
  cpu_device.cc
  cpu_weight.cc
  host.cc
  operand.cc
  packed_head.cc
  project.cc
  simd/amx.cc
  simd/multiply.cc
  simd/pixels.cc
  simd/quantize.cc
  simd/rows.cc
  simd/strips.cc
  simd/ternary.cc
  simd/unpacked.cc
  simd/weigh.cc
  simd/winograd.cc
  thread_pool.cc
  visible_tile.cc
)
target_link_libraries(ternd_cpu PUBLIC ternd_core PRIVATE hwy::hwy)
# A word of a tile is read as whichever type its encoding says.
target_compile_options(ternd_cpu PRIVATE -O3 -fno-strict-aliasing)
# Leaves the instruction sets that bring a new dot product. Tiles need vectors of a known size.
target_compile_definitions(ternd_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)"
)
