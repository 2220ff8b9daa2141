add_library(ternd_cuda STATIC without_cuda.cc)
target_link_libraries(ternd_cuda PUBLIC ternd_core)
