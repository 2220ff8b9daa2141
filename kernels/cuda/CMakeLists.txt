if(NOT TERND_CUDA)
  add_library(ternd_cuda STATIC without_cuda.cc)
  target_link_libraries(ternd_cuda PUBLIC ternd_core)
  return()
endif()

find_package(CUDAToolkit 13.0 REQUIRED)
find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90.hpp REQUIRED)

add_library(ternd_cuda STATIC
  attention/attend.cc
  attention/mask_tiles.cu
  attention/merge.cu
  attention/plan.cc
  convert.cu
  cuda_backend.cc
  cuda_device.cc
  diffusion_steps.cu
  few_tokens.cu
  operand.cu
  qk_norm_rope.cu
  runtime.cc
  weights.cu
  conv/convolve.cc
  conv/direct.cu
  conv/filter.cu
  conv/gemm.cu
  conv/image_map.cc
  conv/norm.cu
  conv/rewrite.cu
  conv/tiling.cc
  sm90/attention_8bit.cu
  sm90/attention_hstu.cu
  sm90/attention_softmax.cu
  sm90/gemm.cu
  sm90/quantize_kv.cu
  sm90/tensor_map.cc
)
target_include_directories(ternd_cuda SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
target_compile_definitions(ternd_cuda PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
target_compile_options(ternd_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
# The static runtime loads the driver when it is first used, so one binary serves without one too.
target_link_libraries(ternd_cuda PUBLIC ternd_core PRIVATE CUDA::cudart_static)
