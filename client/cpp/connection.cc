#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <string_view>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace ternd::client {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(20);
constexpr absl::Duration kLongestBackoff = absl::Seconds(1);

bool IsBusy(const grpc::Status& status, const grpc::ClientContext& context) {
  return status.error_code() == grpc::StatusCode::RESOURCE_EXHAUSTED &&
         context.GetServerTrailingMetadata().contains("grpc-retry-pushback-ms");
}

// Empty for no path.
absl::StatusOr<std::string> ReadFile(std::string_view option, const std::string& path) {
  std::ostringstream content;
  if (path.empty() || content << std::ifstream(path).rdbuf()) return std::move(content).str();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s; it must be a readable file that is not empty", option, path));
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadFile("token_file", path));
  absl::StripAsciiWhitespace(&token);
  if (token.empty() == path.empty() && std::ranges::all_of(token, absl::ascii_isgraph)) {
    return token;
  }
  return absl::InvalidArgumentError("token_file must hold one token, of ASCII and without spaces");
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> NewCredentials(
    std::string_view address, const ConnectOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("tls_cert and tls_key must be given together");
  }
  if (options.tls || !options.tls_ca.empty() || !options.tls_cert.empty()) {
    grpc::SslCredentialsOptions tls;
    ABSL_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadFile("tls_ca", options.tls_ca));
    ABSL_ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadFile("tls_cert", options.tls_cert));
    ABSL_ASSIGN_OR_RETURN(tls.pem_private_key, ReadFile("tls_key", options.tls_key));
    return grpc::SslCredentials(tls);
  }
  if (options.token_file.empty()) return grpc::InsecureChannelCredentials();
  // Plaintext too, but gRPC drops a connection that leaves this host before it sends anything.
  const bool is_unix = address.starts_with("unix:") || address.starts_with("unix-abstract:");
  return grpc::experimental::LocalCredentials(is_unix ? UDS : LOCAL_TCP);
}

grpc::ChannelArguments Arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would send even loopback calls to the $http_proxy that is meant for the web.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default calls fail for up to two minutes after a server has come back, on new clients too.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const ConnectOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadToken(options.token_file));
  ABSL_ASSIGN_OR_RETURN(const auto credentials, NewCredentials(address, options));
  return std::shared_ptr<Connection>(new Connection(
      grpc::CreateCustomChannel(address, credentials, Arguments()), std::move(token), options));
}

Connection::Connection(const std::shared_ptr<grpc::Channel>& channel, std::string token,
                       const ConnectOptions& options)
    : stub_(channel), token_(std::move(token)), retry_(options.retry), recover_(options.recover) {}

void Connection::Remember(const std::string& hold, Holdings::Recipe recipe) {
  if (recover_) holdings_.Add(hold, std::move(recipe));
}

absl::Status Connection::Call(absl::Duration timeout, Attempt attempt) {
  const absl::Time deadline = absl::Now() + timeout;
  for (std::set<std::string> tried;;) {
    absl::Status status = CallWhenAdmitted(deadline, attempt);
    const std::optional<std::string> handle = MissingHandle(status);
    if (!handle || !tried.insert(*handle).second) return status;
    ABSL_ASSIGN_OR_RETURN(const bool restored, holdings_.Restore(*handle, deadline));
    if (!restored) return status;
  }
}

absl::Status Connection::CallWhenAdmitted(absl::Time deadline, Attempt attempt) {
  for (absl::Duration backoff = kFirstBackoff;; backoff = std::min(2 * backoff, kLongestBackoff)) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(deadline));
    if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
    const grpc::Status status = attempt(stub_, context);
    if (retry_ && IsBusy(status, context)) {
      // At random, so that callers who were refused together do not return together.
      const absl::Duration pause = backoff * absl::Uniform(absl::BitGen(), 0.5, 1.0);
      if (absl::Now() + pause < deadline) {
        absl::SleepFor(pause);
        continue;
      }
    }
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
}

}  // namespace ternd::client
