// The readers of data/files.h on bytes in memory, which is where the fuzzers call them.
#pragma once

#include <string>
#include <string_view>

#include "data/files.h"

namespace shoal::detail {

Tensor parse_idx(std::string_view bytes);
Tensor parse_npy(std::string_view bytes);
// `rounded` gets a sentence on the first whole number that the dtype changed, if there is one.
data::Table parse_csv(std::string bytes, const data::CsvOptions& options = {}, std::string* rounded = nullptr);

}  // namespace shoal::detail
