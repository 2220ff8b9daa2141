#pragma once

#include <string>
#include <string_view>

// What --listen takes: HOST:PORT, unix:PATH or unix-abstract:NAME.
namespace ternd {

bool IsUnix(std::string_view address);

// Whether it is certain that only this host can reach it.
bool IsLocal(std::string_view address);

// Whether it is the path of a Unix socket on which some process listens.
bool IsLiveSocketFile(std::string_view address);

// `address` with the port that the system chose in the place of 0.
std::string WithPort(std::string_view address, int port);

}  // namespace ternd
