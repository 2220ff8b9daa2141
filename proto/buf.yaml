version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore:
    - grpc  # gRPC's own protocol, whose names are fixed.
breaking:
  use:
    - FILE
