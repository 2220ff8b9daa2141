#pragma once

#include <exception>
#include <new>

#include "absl/status/status.h"

namespace ternd {

// Runs `work`, which returns a Status or StatusOr, and turns what a library throws into an error,
// so that it fails one call and not the process.
template <class Work>
auto Guarded(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of host memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace ternd
