#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/checkpoint/checkpoint.h"

namespace ternd::checkpoint {

// Translates BFL's names for the transformer's modules into those of one checkpoint.
class TensorNames {
 public:
  explicit TensorNames(const Checkpoint& checkpoint);

  // The modules whose rows, stacked, are those of `name`. diffusers has three for q, k and v.
  std::vector<std::string> Modules(std::string_view name) const;

  // Whether the module has its lower half of the rows first.
  bool SwapsHalves(std::string_view name) const;

  // One more than the highest number of a block in "double_blocks" or "single_blocks".
  int64_t CountBlocks(std::string_view stack) const;

  // Whether any tensor belongs to that module.
  bool Has(std::string_view name) const;

  std::string_view norm_suffix() const { return diffusers_ ? ".weight" : ".scale"; }

 private:
  bool HasPrefix(std::string_view prefix) const;

  const Checkpoint& checkpoint_;
  std::string prefix_;  // Of every name.
  bool diffusers_;
};

}  // namespace ternd::checkpoint
