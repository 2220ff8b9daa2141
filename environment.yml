# The compiler, CUDA and every C++ library. `./run` installs this into .env/build.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake=4
  - ninja=1.13
  - patchelf
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cuda-cudart-dev=13.0
  - cuda-cudart-static=13.0
  - cuda-cuobjdump=13.0
  - cutlass=4.3.5
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil=20260526
  - openssl=3
  - prometheus-cpp=1.3
  - gtest=1.18
  - libhwy=1.4
  - libpng=1.6
  - zlib=1.3
  - nlohmann_json=3.12
