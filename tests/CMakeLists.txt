add_subdirectory(reference)
add_subdirectory(server)
