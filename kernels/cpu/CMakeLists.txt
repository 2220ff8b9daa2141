add_library(ternd_cpu STATIC cpu_device.cc)
target_link_libraries(ternd_cpu PUBLIC ternd_core)
target_compile_options(ternd_cpu PRIVATE -fopenmp-simd)
