#include "parallel/pipeline/schedule.h"

#include <algorithm>

namespace shoal::detail {

std::vector<Turn> gpipe(int micro_batches) {
  std::vector<Turn> turns;
  for (int i = 0; i < micro_batches; ++i) turns.push_back({Direction::forward, i});
  for (int i = micro_batches - 1; i >= 0; --i) turns.push_back({Direction::backward, i});
  return turns;
}

std::vector<Turn> one_f_one_b(int micro_batches, int stage, int stages) {
  const int lead = std::min(stages - 1 - stage, micro_batches);
  std::vector<Turn> turns;
  for (int i = 0; i < micro_batches + lead; ++i) {
    if (i < micro_batches) turns.push_back({Direction::forward, i});
    if (i >= lead) turns.push_back({Direction::backward, i - lead});
  }
  return turns;
}

}  // namespace shoal::detail
