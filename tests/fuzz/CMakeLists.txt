add_executable(ternd_checkpoint_fuzzer checkpoint_fuzzer.cc)
add_executable(ternd_weight_fuzzer weight_fuzzer.cc)

foreach(fuzzer ternd_checkpoint_fuzzer ternd_weight_fuzzer)
  target_link_libraries(${fuzzer} PRIVATE ternd_checkpoint absl::check)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
