add_executable(ternd_steps steps.cc)
target_link_libraries(ternd_steps PRIVATE ternd_cuda ternd_models ternd_reference absl::flags_parse)
