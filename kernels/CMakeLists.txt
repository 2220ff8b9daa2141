# Everything that does not depend on a backend: tensors, formats and the definition of each op.
add_library(ternd_core STATIC
  core/backend.cc
  core/buffer_pool.cc
  core/tensor.cc
  core/workspace.cc
  formats/host_weight.cc
  formats/weight_format.cc
  ops/attention.cc
  ops/conv.cc
  ops/hstu_attention.cc
  ops/linear.cc
  ops/qkv.cc
  ops/sequences.cc
)
target_include_directories(ternd_core PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ternd_core PUBLIC
  absl::cord absl::inlined_vector absl::status_macros absl::statusor absl::str_format
  absl::strings Threads::Threads
)

add_subdirectory(cpu)
add_subdirectory(cuda)
