find_package(PNG REQUIRED)
add_library(ternd_models STATIC
  models/blocks.cc
  models/diffusion.cc
  models/double_blocks.cc
  models/embeddings.cc
  models/png.cc
  models/single_blocks.cc
  models/transformer.cc
  models/transformer_pass.cc
  models/vae_decoder.cc
  models/vae_reader.cc
  models/vae_weights.cc
)
target_link_libraries(ternd_models PUBLIC ternd_core PRIVATE absl::cleanup PNG::PNG)

find_package(nlohmann_json CONFIG REQUIRED)
add_library(ternd_checkpoint STATIC
  checkpoint/checkpoint.cc
  checkpoint/file.cc
  checkpoint/gguf.cc
  checkpoint/json_files.cc
  checkpoint/model_folder.cc
  checkpoint/networks.cc
  checkpoint/stored_matrix.cc
  checkpoint/tensor_names.cc
)
target_link_libraries(ternd_checkpoint PUBLIC ternd_models PRIVATE nlohmann_json::nlohmann_json)

find_package(OpenSSL REQUIRED)
add_library(ternd_store STATIC
  store/model_store.cc
  store/names.cc
  store/resident_cache.cc
  store/stored_model.cc
  store/stored_weight.cc
  store/weight_store.cc
  store/weight_upload.cc
)
target_link_libraries(ternd_store
  PUBLIC ternd_checkpoint absl::flat_hash_map absl::flat_hash_set
  PRIVATE ternd_cpu OpenSSL::Crypto
)

add_library(ternd_engine STATIC
  engine/engine.cc
  engine/execute.cc
  engine/warm_up.cc
  engine/watched_backend.cc
  engine/worker_pool.cc
)
target_link_libraries(ternd_engine PUBLIC ternd_store absl::any_invocable PRIVATE absl::cleanup)

find_package(prometheus-cpp CONFIG REQUIRED)
add_library(ternd_metrics STATIC metrics/metrics.cc)
target_link_libraries(ternd_metrics PUBLIC ternd_engine PRIVATE prometheus-cpp::pull)

configure_file(version.h.in version.h)
add_library(ternd_rpc STATIC
  rpc/access.cc
  rpc/address.cc
  rpc/binder.cc
  rpc/conclude.cc
  rpc/decode.cc
  rpc/decode_models.cc
  rpc/encode.cc
  rpc/server.cc
  rpc/service.cc
  rpc/stream_reactor.cc
  rpc/upload_reactor.cc
  rpc/wire.cc
)
target_include_directories(ternd_rpc PUBLIC ${PROJECT_BINARY_DIR})
target_link_libraries(ternd_rpc
  PUBLIC ternd_engine ternd_metrics absl::time
  PRIVATE ternd_proto absl::log absl::random_random gRPC::grpc++_reflection OpenSSL::Crypto
)

add_executable(ternd flag_types.cc main.cc watchdog.cc)
target_link_libraries(ternd PRIVATE
  ternd_cpu ternd_cuda ternd_health_proto ternd_rpc
  absl::flags absl::flags_parse absl::log absl::log_flags absl::log_initialize absl::synchronization
)
