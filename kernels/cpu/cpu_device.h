#pragma once

#include <memory>

#include "kernels/core/device.h"

namespace ternd {

// The host's processors. Each step runs on `threads` threads; 0 means one for every core that the
// process may use.
std::unique_ptr<Device> OpenCpuDevice(int threads = 0);

}  // namespace ternd
