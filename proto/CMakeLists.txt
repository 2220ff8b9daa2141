set(generated ${CMAKE_CURRENT_BINARY_DIR})

add_library(ternd_proto STATIC
  ternd/v1/call.proto
  ternd/v1/models.proto
  ternd/v1/ops.proto
  ternd/v1/service.proto
  ternd/v1/tensor.proto
  ternd/v1/weights.proto
)
target_include_directories(ternd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(ternd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
protobuf_generate(TARGET ternd_proto PROTOC_OUT_DIR ${generated})
protobuf_generate(TARGET ternd_proto PROTOC_OUT_DIR ${generated}
  PROTOS ternd/v1/service.proto
  LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
)

# An object library, because only reflection uses it and a linker would drop it from an archive.
add_library(ternd_health_proto OBJECT grpc/health/v1/health.proto)
target_include_directories(ternd_health_proto SYSTEM PUBLIC ${generated})
target_link_libraries(ternd_health_proto PUBLIC protobuf::libprotobuf)
protobuf_generate(TARGET ternd_health_proto PROTOC_OUT_DIR ${generated})
