// A Recording as text for a terminal.
#include <algorithm>
#include <functional>
#include <sstream>

#include "engine/allocator.h"
#include "engine/require.h"
#include "parallel/trace/profile.h"

namespace shoal::detail {
namespace {

constexpr std::size_t line_width = 100;

std::string wrapped(const std::string& text, const std::string& indent) {
  std::string lines, line = indent;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (line.size() + word.size() >= line_width && line != indent) lines += std::exchange(line, indent) + "\n";
    line += (line == indent ? "" : " ") + word;
  }
  return lines + line + "\n";
}

// A table with a column for each device, in as many parts as fit a line.
class DeviceTable {
 public:
  DeviceTable(const Recording& recording, const Profile& profile, const char* title) : profile_(profile) {
    rows_.push_back({title});
    for (int device = 0; device < std::ssize(recording.devices); ++device) rows_[0].push_back(recording.label(device));
  }

  void add(const std::string& name, const std::function<std::string(const Profile::Use&)>& cell) {
    std::vector<std::string>& row = rows_.emplace_back(1, "  " + name);
    for (const Profile::Use& use : profile_.devices) row.push_back(cell(use));
    if (std::all_of(row.begin() + 1, row.end(), [](auto& text) { return text == "-"; })) rows_.pop_back();
  }

  std::string text() const {
    constexpr std::size_t first_width = 24;
    const std::size_t width = std::max<std::size_t>(12, rows_[0].back().size() + 2);
    const std::size_t fit = std::max<std::size_t>(1, (line_width - first_width) / width);
    std::string text;
    for (std::size_t first = 1; first < rows_[0].size(); first += fit) {
      for (const std::vector<std::string>& row : rows_) {
        text += fmt::format("\n{:<{}}", row[0], first_width);
        for (std::size_t i = first; i < std::min(first + fit, row.size()); ++i)
          text += fmt::format("{:>{}}", row[i], width);
      }
      text += "\n";
    }
    return text;
  }

 private:
  const Profile& profile_;
  std::vector<std::vector<std::string>> rows_;
};

std::string size_cell(std::int64_t bytes) { return bytes == 0 ? "-" : bytes_text(static_cast<std::size_t>(bytes)); }

std::string time_table(const Recording& recording, const Profile& profile) {
  DeviceTable table(recording, profile, "Time per step");
  for (std::size_t phase = 0; phase < phase_names.size(); ++phase) {
    table.add(phase_names[phase], [&](const Profile::Use& use) {
      return use.time[phase] == 0 ? "-" : time_text(static_cast<double>(use.time[phase]) / profile.steps);
    });
  }
  const auto window = static_cast<double>(std::max<Nanoseconds>(1, profile.end - profile.begin));
  table.add("busy computing", [&](const Profile::Use& use) { return fmt::format("{:.0f}%", 100 * use.busy / window); });
  return table.text();
}

std::string memory_table(const Recording& recording, const Profile& profile) {
  DeviceTable table(recording, profile, "Memory at its peak");
  for (std::size_t role = 0; role < role_names.size(); ++role) {
    table.add(role_names[role], [&](const Profile::Use& use) { return size_cell(use.at_peak[role]); });
  }
  table.add("in all", [](const Profile::Use& use) { return size_cell(use.peak); });
  return table.text();
}

}  // namespace

std::string time_text(double nanoseconds) {
  if (nanoseconds < 999'500) return fmt::format("{:.3g} us", nanoseconds / 1e3);
  return nanoseconds < 999.5e6 ? fmt::format("{:.3g} ms", nanoseconds / 1e6)
                               : fmt::format("{:.2f} s", nanoseconds / 1e9);
}

std::vector<std::string> notes_on(const Recording& recording, const Profile& profile) {
  const std::string each = time_text(static_cast<double>(profile.end - profile.begin) / profile.steps);
  std::vector<std::string> notes;
  if (recording.steps.size() >= 2) {
    notes.push_back(fmt::format("{} steps. Times leave out the first, which warms up: the others take {} each.",
                                recording.steps.size(), each));
  } else if (profile.steps > 1) {
    notes.push_back(
        fmt::format("No optimizer ran, so each of {} passes counts as a step, of {}.", profile.steps, each));
  } else {
    notes.push_back(fmt::format("The whole trace counts as one step, of {}.", each));
  }
  if (recording.link) {
    notes.push_back(
        fmt::format("A simulated slow link is on: a copy between CPU devices waits {}, then moves {:g} MB/s.",
                    time_text(recording.link->latency * 1e9), recording.link->bytes_per_second / 1e6));
  }
  if (std::ssize(recording.processes) < recording.world_size) {
    notes.push_back(fmt::format("This shows {} of {} processes.", recording.processes.size(), recording.world_size));
  }
  if (recording.full) notes.emplace_back("The trace ran out of room, and ends before the run does.");
  return notes;
}

std::string summary_of(const Recording& recording) {
  const Profile profile = profile_of(recording);
  std::string text;
  for (const std::string& note : notes_on(recording, profile)) text += wrapped(note, "");
  text += time_table(recording, profile) + memory_table(recording, profile);
  if (!recording.traffic.empty()) text += "\nTraffic in the whole trace\n";
  for (const Recording::Traffic& link : recording.traffic) {
    text += fmt::format("  {} -> {}  {:>10} in {} cop{}\n", recording.label(link.from), recording.label(link.to),
                        size_cell(link.bytes), link.copies, link.copies == 1 ? "y" : "ies");
  }
  const std::vector<Finding> findings = findings_of(recording, profile);
  if (findings.empty()) text += "\nNo findings.\n";
  for (const Finding& finding : findings) {
    text += fmt::format("\nFinding: {} [{}]\n", finding.title, finding.id);
    text += wrapped(finding.evidence, "  ") + wrapped("Remedy: " + finding.remedy, "  ");
  }
  return text;
}

}  // namespace shoal::detail
