# The linters, and the gRPC client that CI calls a server with. Installed into .env/lint.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22
  - clang-tools=22
  - buf=1.66
  - grpcurl=1.9
  - ruff=0.16
  - shellcheck=0.11
