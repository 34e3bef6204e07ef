// A progress bar with loss, speed and time left. Off a terminal it prints a plain line now and then.
#pragma once

#include <unistd.h>

#include "examples/example.h"

namespace example {

class Progress {
 public:
  Progress(std::string title, std::int64_t steps) : title_(std::move(title)), steps_(steps) {}

  // Reading a loss waits for its device, so that happens only when a line is due.
  void step(const shoal::Tensor& loss, std::int64_t images) {
    losses_ = losses_.defined() ? losses_ + loss.detach() : loss.detach();
    images_ += images;
    ++unshown_;
    const bool last = ++done_ == steps_;
    if (!last && clock_.seconds() - shown_at_ < (terminal_ ? 0.2 : 5)) return;
    const double mean_loss = std::exchange(losses_, {}).item() / static_cast<double>(std::exchange(unshown_, 0));
    shown_at_ = clock_.seconds();
    const double share = static_cast<double>(done_) / static_cast<double>(steps_);
    const std::string bar = fmt::format("[{:<20}] ", std::string(static_cast<std::size_t>(share * 20), '#'));
    fmt::print("{}{} {}{:3.0f}%  loss {:.4f}  {:.0f} images/s  {:.0f} s {}{}", terminal_ ? "\r\033[K" : "", title_,
               terminal_ ? bar : "", share * 100, mean_loss, static_cast<double>(images_) / shown_at_,
               last ? shown_at_ : shown_at_ * (1 - share) / share, last ? "in all" : "left",
               last || !terminal_ ? "\n" : "");
    std::fflush(stdout);
  }

 private:
  std::string title_;
  std::int64_t steps_, done_ = 0, unshown_ = 0, images_ = 0;
  shoal::Tensor losses_;  // the sum of those not shown yet
  Stopwatch clock_;
  double shown_at_ = 0;
  bool terminal_ = isatty(STDOUT_FILENO) != 0;
};

}  // namespace example
