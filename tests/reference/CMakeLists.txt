# What every result is measured against: float64 maths, error bounds and seeded inputs.
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(ternd_reference STATIC error.cc host_tensor.cc images.cc reference.cc synthetic.cc)
target_link_libraries(ternd_reference PUBLIC ternd_core PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(ternd_reference PRIVATE -O3)
