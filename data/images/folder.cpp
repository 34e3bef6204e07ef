// ImageFolder: finding the pictures in a folder of class folders.
#include <algorithm>
#include <array>

#include "data/file.h"
#include "data/images/codecs.h"
#include "ops/create.h"

namespace shoal::data {
namespace {

using namespace detail;
namespace fs = std::filesystem;

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// What systems, archivers, editors and browsers leave behind. Some of it holds pictures, such as thumbnails.
bool is_stray(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name.ends_with('~') ||
         among(name, {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}) ||
         among(ending_of(path), {".bak", ".tmp", ".part", ".crdownload", ".thm"});
}

enum class Content { readable, other_format, no_picture };

// A file is opened only if its ending does not tell.
Content content_of(const fs::directory_entry& entry) {
  const std::string ending = ending_of(entry);
  if (among(ending, {".png", ".jpg", ".jpeg"})) return Content::readable;
  if (among(ending,
            {".heic", ".heif", ".avif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".jxl", ".jp2", ".ppm", ".pgm",
             ".pbm",  ".pnm",  ".tga",  ".exr",  ".psd", ".svg", ".dcm", ".cr3",  ".raf", ".orf", ".rw2"}))
    return Content::other_format;
  const File file(entry.is_regular_file() ? std::fopen(entry.path().c_str(), "rbe") : nullptr);
  std::array<char, signature_size> start{};
  const std::size_t size = file ? std::fread(start.data(), 1, start.size(), file.get()) : 0;
  const std::string_view format = image_format({start.data(), size});
  if (format.empty()) return Content::no_picture;
  return among(format, {"PNG", "JPEG"}) ? Content::readable : Content::other_format;
}

// Sorted, and without the strays.
std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_stray(entry)) entries.push_back(entry);
  }
  std::ranges::sort(entries, {}, [](const auto& entry) -> const std::string& { return entry.path().native(); });
  return entries;
}

struct Pictures {
  std::vector<std::string> readable, other_format;
};

// Links are followed, but not back to one of the `parents`, the folders that led here.
void collect(const fs::path& folder, std::vector<fs::path> parents, Pictures& pictures) {
  if (std::ranges::any_of(parents, [&](const fs::path& parent) { return fs::equivalent(parent, folder); })) return;
  parents.push_back(folder);
  for (const fs::directory_entry& entry : entries_of(folder)) {
    if (entry.is_directory()) {
      collect(entry, parents, pictures);
    } else if (const Content content = content_of(entry); content != Content::no_picture) {
      (content == Content::readable ? pictures.readable : pictures.other_format).push_back(entry.path());
    }
  }
}

}  // namespace

ImageFolder::ImageFolder(const fs::path& root, const ImageFolderOptions& options)
    : options_(options.image), classes_(options.classes) {
  naming_file("ImageFolder", root, [&] {
    Pictures pictures;
    try {
      for (const fs::directory_entry& entry : entries_of(root)) {
        if (entry.is_directory()) collect(entry, {root}, pictures);
        if (pictures.readable.empty()) continue;
        const std::string name = entry.path().filename();
        if (options.classes.empty()) classes_.push_back(name);
        const std::int64_t label = std::ranges::find(classes_, name) - classes_.begin();
        require(label < std::ssize(classes_), "the folder {} is not one of .classes. Add it there, or move it away.",
                excerpt(name));
        for (std::string& path : pictures.readable) samples_.push_back({std::move(path), label});
        pictures.readable.clear();
      }
    } catch (const fs::filesystem_error& error) {
      fail("cannot list {}: {}", error.path1() == root ? "the folder" : error.path1().string(), error.code().message());
    }
    if (!pictures.other_format.empty() && !options.skip_other_formats) {
      fail(
          "{} of the pictures cannot be read, since only PNG and JPEG are. The first is {}. Convert them, move them "
          "away, or set .skip_other_formats.",
          pictures.other_format.size(), pictures.other_format.front());
    }
    require(
        !samples_.empty(),
        "no folder in it holds a PNG or JPEG file. Put the pictures of each class in a folder of its own, as in {}.",
        (root / "cat" / "1.jpg").string());
  });
}

const ImageFolder::Sample& ImageFolder::sample(std::int64_t index) const {
  require(index >= 0 && index < size(), "ImageFolder: there is no sample {}: they go from 0 to {}.", index, size() - 1);
  return samples_[index];
}

fs::path ImageFolder::path(std::int64_t index) const { return sample(index).path; }

std::int64_t ImageFolder::label(std::int64_t index) const { return sample(index).label; }

Batch ImageFolder::operator()(std::int64_t index) const {
  return {read_image(path(index), options_), full({}, label(index))};
}

}  // namespace shoal::data
