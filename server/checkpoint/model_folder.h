#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/checkpoint/checkpoint.h"

namespace ternd::checkpoint {

// A model's open files, with their headers read.
struct ModelFiles {
  Checkpoint transformer;
  std::optional<Checkpoint> vae;
  std::string version;  // Changes when any of the files does.
};

// Finds the model that `name` stands for in the folder `root`, in any layout of docs/models.md.
// It opens no file outside `root`, whatever the name or a link says. Returns NotFound if there is
// no such model, or else InvalidArgument.
absl::StatusOr<ModelFiles> OpenModel(const std::filesystem::path& root, std::string_view name);

}  // namespace ternd::checkpoint
