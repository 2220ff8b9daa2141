#include "server/rpc/access.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "server/rpc/address.h"
#include "server/rpc/conclude.h"

namespace ternd {
namespace {

constexpr size_t kMinTokenLength = 16;

absl::StatusOr<std::string> ReadFile(std::string_view flag, const std::string& path) {
  std::ostringstream content;
  if (content << std::ifstream(path).rdbuf()) return std::move(content).str();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must be a readable file that is not empty, and %s is not", flag, path));
}

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string content, ReadFile("--token_file", path));
  std::vector<std::string> tokens = absl::StrSplit(content, '\n', absl::SkipWhitespace());
  for (std::string& token : tokens) absl::StripAsciiWhitespace(&token);
  auto is_sound = [](const std::string& token) {
    return token.size() >= kMinTokenLength && std::ranges::all_of(token, absl::ascii_isgraph);
  };
  if (!tokens.empty() && std::ranges::all_of(tokens, is_sound)) return tokens;
  return absl::InvalidArgumentError(absl::StrFormat(
      "--token_file must have a token on each line: at least %d ASCII characters and no spaces, "
      "as from `openssl rand -hex 32`",
      kMinTokenLength));
}

class Gatekeeper final : public grpc::AuthMetadataProcessor {
 public:
  Gatekeeper(bool needs_certificate, std::vector<std::string> tokens, Metrics& metrics)
      : needs_certificate_(needs_certificate), tokens_(std::move(tokens)), metrics_(metrics) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& headers, grpc::AuthContext* connection,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const absl::Status status = Check(headers, *connection);
    // The method's name is still the caller's string, so it cannot be a label.
    return status.ok() ? grpc::Status::OK : Conclude("Authenticate", headers, {status}, metrics_);
  }

 private:
  absl::Status Check(const Headers& headers, const grpc::AuthContext& connection) const {
    const std::string_view path = Header(headers, ":path");
    if (path == "/grpc.health.v1.Health/Check" || path == "/grpc.health.v1.Health/Watch") {
      return absl::OkStatus();
    }
    // The handshake has verified any certificate that there is.
    if (needs_certificate_ &&
        connection.FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty()) {
      return absl::UnauthenticatedError("the server needs a client certificate");
    }
    return tokens_.empty() ? absl::OkStatus() : CheckToken(Header(headers, "authorization"));
  }

  absl::Status CheckToken(std::string_view header) const {
    constexpr std::string_view kScheme = "Bearer ";
    if (!absl::StartsWithIgnoreCase(header, kScheme)) {
      return absl::UnauthenticatedError(
          "the server needs the header `authorization: Bearer TOKEN`");
    }
    const std::string_view given = header.substr(kScheme.size());
    // In constant time, so that a near miss takes no longer than any other.
    auto matches = [&](const std::string& token) {
      return token.size() == given.size() &&
             CRYPTO_memcmp(token.data(), given.data(), given.size()) == 0;
    };
    if (std::ranges::any_of(tokens_, matches)) return absl::OkStatus();
    return absl::UnauthenticatedError("the token is not one of the server's");
  }

  const bool needs_certificate_;
  const std::vector<std::string> tokens_;
  Metrics& metrics_;
};

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> NewTransport(const Access& access,
                                                                      std::string_view address) {
  if (access.tls_cert.empty()) {
    if (access.token_file.empty()) return grpc::InsecureServerCredentials();
    // Plaintext too, but unlike the above able to take a processor.
    return grpc::experimental::LocalServerCredentials(IsUnix(address) ? UDS : LOCAL_TCP);
  }
  grpc::SslServerCredentialsOptions tls;
  auto& [key, chain] = tls.pem_key_cert_pairs.emplace_back();
  ABSL_ASSIGN_OR_RETURN(key, ReadFile("--tls_key", access.tls_key));
  ABSL_ASSIGN_OR_RETURN(chain, ReadFile("--tls_cert", access.tls_cert));
  if (!access.tls_client_ca.empty()) {
    ABSL_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadFile("--tls_client_ca", access.tls_client_ca));
    // Not required in the handshake, so that a probe without one can ask for health.
    tls.client_certificate_request = GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(tls);
}

absl::Status Validate(const Access& access, std::string_view address) {
  const bool has_tls = !access.tls_cert.empty();
  if (has_tls == access.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls_cert and --tls_key must be given together");
  }
  if (!has_tls && !access.tls_client_ca.empty()) {
    return absl::InvalidArgumentError("--tls_client_ca needs --tls_cert and --tls_key");
  }
  if (IsLocal(address)) return absl::OkStatus();
  if (!has_tls && !access.token_file.empty()) {
    return absl::InvalidArgumentError(
        "beyond loopback, --token_file needs --tls_cert and --tls_key");
  }
  const bool authenticates = !access.tls_client_ca.empty() || !access.token_file.empty();
  if (authenticates || access.allow_unauthenticated) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--listen=", address,
      " may be open to other hosts, so it needs --tls_cert and --tls_key, with --token_file or "
      "--tls_client_ca. On a network that you trust, --allow_unauthenticated does without them."));
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> NewCredentials(const Access& access,
                                                                        std::string_view address,
                                                                        Metrics& metrics) {
  ABSL_RETURN_IF_ERROR(Validate(access, address));
  std::vector<std::string> tokens;
  if (!access.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(tokens, ReadTokens(access.token_file));
  }
  ABSL_ASSIGN_OR_RETURN(auto credentials, NewTransport(access, address));
  const bool needs_certificate = !access.tls_client_ca.empty();
  if (needs_certificate || !tokens.empty()) {
    credentials->SetAuthMetadataProcessor(
        std::make_shared<Gatekeeper>(needs_certificate, std::move(tokens), metrics));
  }
  return credentials;
}

}  // namespace ternd
