add_library(ternd_client STATIC client.cc connection.cc holdings.cc messages.cc)
target_include_directories(ternd_client PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ternd_client
  PUBLIC absl::cord absl::status_macros absl::statusor absl::time
  PRIVATE ternd_proto absl::random_random absl::str_format
)
