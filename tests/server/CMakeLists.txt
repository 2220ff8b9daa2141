find_package(GTest CONFIG REQUIRED)

# The store and the engine, on fake devices and without gRPC.
add_executable(ternd_engine_test engine_test.cc fakes.cc store_test.cc)
target_link_libraries(ternd_engine_test PRIVATE ternd_engine)

# The program itself, over loopback.
add_executable(ternd_server_test
  access_test.cc
  end_to_end_test.cc
  fakes.cc
  lifecycle_test.cc
  model_test.cc
  process_test.cc
  server_process.cc
)
target_link_libraries(ternd_server_test PRIVATE
  ternd_client ternd_health_proto ternd_models ternd_proto ternd_reference ternd_rpc absl::check
)
add_dependencies(ternd_server_test ternd)

foreach(test ternd_engine_test ternd_server_test)
  target_link_libraries(${test} PRIVATE GTest::gmock GTest::gtest_main)
  # Optimising GoogleTest's macros takes far longer than these tests run.
  target_compile_options(${test} PRIVATE -O0 -U_FORTIFY_SOURCE)
  add_test(NAME ${test} COMMAND ${test})
  set_tests_properties(${test} PROPERTIES TIMEOUT 300)
endforeach()
