add_library(ternd_models STATIC models/single_blocks.cc)
target_link_libraries(ternd_models PUBLIC ternd_core)
