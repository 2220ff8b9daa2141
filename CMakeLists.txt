cmake_minimum_required(VERSION 3.25)
project(ternd VERSION 0.1.0 LANGUAGES C CXX)

option(TERND_CUDA "Build the CUDA backend" ON)
option(TERND_TESTS "Build the tests and benchmarks" ON)

# Prebuilt Abseil assumes NDEBUG, so a Debug build would not link.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release or RelWithDebInfo" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(TERND_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
endif()

# Without this, the second configure adds -pthread and everything is compiled again.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

if(TERND_TESTS)
  enable_testing()
endif()

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client/cpp)
if(TERND_TESTS)
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(bench/steps)
endif()
