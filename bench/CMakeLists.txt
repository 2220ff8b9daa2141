find_package(nlohmann_json CONFIG REQUIRED)

add_executable(ternd_bench driver/client_subject.cc driver/kernel_subject.cc driver/main.cc)
target_link_libraries(ternd_bench PRIVATE
  ternd_client ternd_cpu ternd_cuda ternd_store absl::flags_parse nlohmann_json::nlohmann_json
)
