// Which files an ImageFolder lists, and with which labels.
#include "tests/check.h"
#include "tests/scratch.h"

using namespace shoal;
using namespace shoal::data;
namespace fs = std::filesystem;
using Names = std::vector<std::string>;

namespace {

void add(const Scratch& folder, const Names& names, std::string_view bytes = "\xFF\xD8\xFF\xE0") {
  for (const std::string& name : names) {
    fs::create_directories((folder / name).parent_path());
    fs::rename(folder.holding(bytes), folder / name);
  }
}

// Each sample's label and its path below the root.
std::string listing(const Scratch& folder, const ImageFolderOptions& options = {}) {
  const ImageFolder images(folder / "", options);
  std::ostringstream text;
  for (std::int64_t i = 0; i < images.size(); ++i) {
    text << images.label(i) << ':' << images.path(i).lexically_relative(folder / "").string() << ' ';
  }
  return text.str();
}

}  // namespace

TEST_CASE("an ImageFolder sorts classes and files, and takes nested folders and any ending of a picture") {
  const Scratch folder;
  add(folder,
      {"dog/b.PNG", "dog/a.JPEG", "cat/2.jpg", "cat/2024/may/1.jpg", "cat/10.jpg", "Owl/download", "Owl/a.jfif"});
  CHECK(ImageFolder(folder / "").classes() == Names{"Owl", "cat", "dog"});
  CHECK(listing(folder) ==
        "0:Owl/a.jfif 0:Owl/download 1:cat/10.jpg 1:cat/2.jpg 1:cat/2024/may/1.jpg 2:dog/a.JPEG 2:dog/b.PNG ");
  CHECK_ERROR(ImageFolder(folder / "").path(7), "ImageFolder", "7", "0 to 6");
  CHECK_ERROR(ImageFolder(folder / "").label(-1), "-1");
}

TEST_CASE("an ImageFolder skips stray files and folders") {
  const Scratch folder;
  add(folder,
      {"cat/1.jpg", "dog/1.jpg", "cover.jpg", "cat/._1.jpg", "cat/1.jpg~", "cat/2.jpg.part", "__MACOSX/cat/1.jpg",
       ".ipynb_checkpoints/1.jpg", "dog/.ipynb_checkpoints/1.jpg", "dog/@eaDir/1.jpg/small.jpg"});
  add(folder, {".DS_Store", "cat/Thumbs.db", "cat/notes.txt", "about/notes.txt"}, "BMW drivers' cats");
  fs::create_directory(folder / "blank");
  CHECK(listing(folder) == "0:cat/1.jpg 1:dog/1.jpg ");
}

TEST_CASE("an ImageFolder follows links, but not in circles") {
  const Scratch folder, elsewhere;
  add(folder, {"cat/1.jpg"});
  add(elsewhere, {"1.jpg"});
  fs::create_directory_symlink(elsewhere / "", folder / "dog");
  fs::create_directory_symlink("..", folder / "cat/up");
  CHECK(listing(folder) == "0:cat/1.jpg 1:dog/1.jpg ");
}

TEST_CASE("pictures in other formats are an Error unless they are to be skipped") {
  const Scratch folder;
  add(folder, {"cat/1.jpg", "cat/2.HEIC"});
  add(folder, {"dog/download"}, "GIF89a");
  CHECK_ERROR(listing(folder), "2 of the pictures", "cat/2.HEIC", ".skip_other_formats");
  CHECK(listing(folder, {.skip_other_formats = true}) == "0:cat/1.jpg ");
}

TEST_CASE("given classes keep their labels in a folder that lacks one") {
  const Scratch folder;
  add(folder, {"cat/1.jpg", "owl/1.jpg"});
  CHECK(listing(folder, {.classes = {"owl", "dog", "cat"}}) == "2:cat/1.jpg 0:owl/1.jpg ");
  CHECK_ERROR(listing(folder, {.classes = {"cat", "dog"}}), "\"owl\"", ".classes");
}

TEST_CASE("a folder without class folders is an Error that shows the layout") {
  const Scratch folder;
  CHECK_ERROR(ImageFolder(folder / "none"), "ImageFolder", "none", "No such file");
  add(folder, {"1.jpg"});
  CHECK_ERROR(ImageFolder(folder / "1.jpg"), "1.jpg", "Not a directory");
  CHECK_ERROR(listing(folder), "no folder in it holds", "cat/1.jpg");
}
