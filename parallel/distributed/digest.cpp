#include "parallel/distributed/digest.h"

#include <algorithm>

#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"

namespace shoal::detail {

Digest digest_of(const Tensor& tensor) {
  if (!tensor.defined() || tensor.device().is_meta()) return {};
  // So that a large weight needs no large copy on the host, and a GPU is waited for seldom.
  const std::int64_t slice = tensor.device().is_cuda() ? 1 << 22 : 1 << 16, piece = 1 << 16;
  const Tensor flat = tensor.detach().flatten();
  Digest digest;
  for (std::int64_t first = 0; first < flat.numel(); first += slice) {
    const Tensor on_host = flat.narrow(0, first, std::min(slice, flat.numel() - first));
    const auto values = on_host.to_vector<double>();
    for (auto from = values.begin(); from != values.end();) {
      const auto to = from + std::min<std::int64_t>(piece, values.end() - from);
      digest.add({std::exchange(from, to), to});
    }
  }
  return digest;
}

std::string first_unlike(Group& group, const char* operation, const NamedTensors& tensors, bool exactly) {
  std::string own;
  for (const auto& entry : tensors) {
    const Digest digest = digest_of(entry.second);
    own += pack(digest.hash, digest.sum, digest.magnitude);
  }
  const std::vector<std::string> notes =
      group.exchange(operation, fmt::format("a comparison of {} tensors", tensors.size()), own);
  std::vector<Unpacker> ranks(notes.begin(), notes.end());
  for (const auto& entry : tensors) {
    const auto first = ranks[0].read<Digest>();
    for (int rank = 1; rank < group.size(); ++rank) {
      const auto other = ranks[rank].read<Digest>();
      if (first.matches(other, exactly)) continue;
      return fmt::format("{} differs between rank {} and rank {} (its elements sum to {} and {})", entry.first,
                         group.root_rank(0), group.root_rank(rank), first.sum, other.sum);
    }
  }
  return {};
}

std::optional<Difference> first_difference(const std::vector<std::string>& lists) {
  const auto other = std::ranges::find_if(lists, [&](const std::string& lines) { return lines != lists[0]; });
  if (other == lists.end()) return {};
  Unpacker first(lists[0]), second(*other);
  for (std::size_t line = 0;; ++line) {
    const std::string_view expected = first.string(), found = second.string();
    const auto shown = [](std::string_view text) { return std::string(text.empty() ? "nothing more" : text); };
    if (expected != found)
      return Difference{line, static_cast<int>(other - lists.begin()), shown(expected), shown(found)};
  }
}

}  // namespace shoal::detail
