find_package(hwy CONFIG REQUIRED)
find_package(PNG REQUIRED)

add_executable(ternd_kernel_tests
  attention_isolation_test.cc
  attention_options_test.cc
  attention_test.cc
  backend_test.cc
  core_test.cc
  cpu_test.cc
  fixture.cc
  flux_reference.cc
  hstu_attention_test.cc
  linear_test.cc
  runner.cc
  single_blocks_test.cc
  transformer_test.cc
  validation_test.cc
  vae_test.cc
  conv_test.cc
)
target_link_libraries(ternd_kernel_tests PRIVATE
  ternd_cpu ternd_cuda ternd_models ternd_reference absl::hash GTest::gtest_main hwy::hwy PNG::PNG
)
if(TERND_CUDA)
  target_sources(ternd_kernel_tests PRIVATE attention_plan_test.cc)
endif()
# The time goes to the kernels and the reference, so the tests may as well compile quickly.
target_compile_options(ternd_kernel_tests PRIVATE -O1)

add_test(NAME kernels COMMAND ternd_kernel_tests)
