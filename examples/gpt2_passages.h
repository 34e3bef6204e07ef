// A token file as a data set of passages, read from the disk as they are needed.
#pragma once

#include <fmt/core.h>
#include <shoal.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "examples/models/gpt2.h"

namespace gpt2 {

// A passage ends with its document, at the end-of-text token, or else after `context` targets. The next one starts from
// its last token, so each token but the file's first is a target once.
//
// A list of all passages could be larger than memory. So the file is taken in blocks, only the number of passages
// before each block is kept, and a block is cut again when one of its passages is wanted.
class Passages {
 public:
  // Goes through the file once, so that a bad token is found before training.
  Passages(const std::filesystem::path& path, std::int64_t context, const models::Gpt2Config& config)
      : file_(path), context_(context), block_size_(256 * context), end_of_text_(config.eos_token_id) {
    const auto refuse = [&](const std::string& fault) {
      throw shoal::Error(fmt::format("{} {}. Make it with scripts/gpt2-tokens, for this model.", path.string(), fault));
    };
    if (file_.shape().size() != 1 || file_.rows(0, 0).dtype() != shoal::DType::int64) {
      refuse("is not a one-dimensional array of uint16 or wider integers");
    }
    for (std::int64_t block = 0; block * block_size_ + 1 < file_.shape()[0]; ++block) {
      const std::vector<std::int64_t> tokens = read(block);
      for (const std::int64_t token : tokens) {
        if (token >= 0 && token < config.vocab_size) continue;
        refuse(fmt::format("has the token {}, outside the vocabulary of {}", token, config.vocab_size));
      }
      passages_before_.push_back(size() + std::ssize(cut(tokens)));
    }
  }

  std::int64_t size() const { return passages_before_.back(); }

  // A passage's tokens, and as targets the tokens that follow them.
  shoal::data::Batch operator[](std::int64_t index) const {
    const std::int64_t block = std::ranges::upper_bound(passages_before_, index) - passages_before_.begin() - 1;
    const std::vector<std::int64_t> tokens = read(block);
    const std::span<const std::int64_t> passage = cut(tokens)[index - passages_before_[block]];
    const shoal::Tensor ids = shoal::tensor(passage, {std::ssize(passage)});
    return {ids.slice(0, 0, -1), ids.slice(0, 1)};
  }

 private:
  // With the first token of the next block, which is the last target of this one.
  std::vector<std::int64_t> read(std::int64_t block) const {
    const shoal::DeviceGuard host("cpu");
    const std::int64_t first = block * block_size_;
    return file_.rows(first, std::min(block_size_ + 1, file_.shape()[0] - first)).to_vector<std::int64_t>();
  }

  std::vector<std::span<const std::int64_t>> cut(std::span<const std::int64_t> tokens) const {
    std::vector<std::span<const std::int64_t>> passages;
    for (std::int64_t first = 0, last = 1; last < std::ssize(tokens); ++last) {
      if (tokens[last] == end_of_text_ || last - first == context_ || last + 1 == std::ssize(tokens)) {
        passages.push_back(tokens.subspan(first, last - first + 1));
        first = last;
      }
    }
    return passages;
  }

  shoal::data::NpyFile file_;
  std::int64_t context_, block_size_, end_of_text_;
  std::vector<std::int64_t> passages_before_{0};  // each block, and then the end of the file
};

}  // namespace gpt2
