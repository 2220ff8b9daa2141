#pragma once

#include <string>

namespace ternd::client {

// How to reach a server. Each string is a file's path, or empty.
struct ConnectOptions {
  bool tls = false;               // Any of the next three implies it.
  std::string tls_ca;             // Who signs the server's certificate. By default, the system's.
  std::string tls_cert, tls_key;  // The client's own, for mutual TLS.
  std::string token_file;         // One token. Without TLS it is sent to this host only.

  // Whether to send a call again, within its timeout, that the server had no room for.
  bool retry = true;
  // Whether to upload and load again what the server has lost. The client then keeps each upload's
  // cord until its release.
  bool recover = true;
};

}  // namespace ternd::client
