// Reading, writing and transforming images, which are [channels, height, width]. docs/images.md describes them.
// The functions are templates, so that a program's own functions of these names win.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "../../ops/conv.h"
#include "../loader.h"

namespace shoal::data {

// rgb is three channels and gray one, without alpha. stored is the file's own: grey or RGB, then alpha if it has any.
enum class ImageChannels { rgb, gray, stored };

struct ImageOptions {
  ImageChannels channels = ImageChannels::rgb;
  std::int64_t max_pixels = 120'000'000;  // height times width; a larger image is refused before it is decoded
};

// A PNG or JPEG file as uint8 on the current device, turned upright as its EXIF data says. Of 16 bits it keeps the
// upper 8. Any number of threads may read at once.
template <class = void>
Tensor read_image(const std::filesystem::path& path, ImageOptions options = {});
// A uint8 image as .png, .jpg or .jpeg. All or nothing: after a failure the old file is whole.
template <class = void>
void write_image(const Tensor& image, const std::filesystem::path& path);

struct ImageFolderOptions {
  ImageOptions image{};
  // The names of the labels, in order. Give a test set the training set's, in case it lacks a class.
  std::vector<std::string> classes{};
  bool skip_other_formats = false;  // otherwise a picture that is neither PNG nor JPEG is an Error
};

// A data set with a folder for each class, as in root/cat/1.jpg. It lists the files once, and reads one when asked.
class ImageFolder {
 public:
  explicit ImageFolder(const std::filesystem::path& root, const ImageFolderOptions& options = {});

  std::int64_t size() const { return std::ssize(samples_); }
  // The sorted names of the folders that hold pictures, unless the options gave them. A label is a place in this list.
  const std::vector<std::string>& classes() const { return classes_; }
  // The samples are sorted by path.
  std::filesystem::path path(std::int64_t index) const;
  std::int64_t label(std::int64_t index) const;
  // The image and its label, an int64 scalar, on the current device.
  Batch operator()(std::int64_t index) const;

 private:
  struct Sample {
    std::string path;
    std::int64_t label;
  };
  const Sample& sample(std::int64_t index) const;

  ImageOptions options_;
  std::vector<std::string> classes_;
  std::vector<Sample> samples_;
};

// These take [..., height, width]. The random ones draw from this thread's generator, once for all of a batch.

// Views of a part that lies inside the image.
template <class = void>
Tensor crop(const Tensor& image, std::int64_t top, std::int64_t left, Size2d size);
template <class = void>
Tensor center_crop(const Tensor& image, Size2d size);
template <class = void>
Tensor random_crop(const Tensor& image, Size2d size);

// Left and right change places. flip(image, -2) turns an image upside down.
template <class = void>
Tensor horizontal_flip(const Tensor& image);
template <class = void>
Tensor random_horizontal_flip(const Tensor& image, double probability = 0.5);

// Bilinear, and when it shrinks every pixel counts. For uint8 or floating images, on the CPU and with no gradient.
template <class = void>
Tensor resize(const Tensor& image, Size2d size);
// The same, keeping the proportions.
template <class = void>
Tensor resize_shorter_side(const Tensor& image, std::int64_t length);

struct GridOptions {
  std::int64_t columns = 8;
  std::int64_t padding = 2;  // pixels between the images and around them
  double pad_value = 0;
};
// One image that shows a batch [count, channels, height, width], row by row.
template <class = void>
Tensor make_grid(const Tensor& batch, GridOptions options = {});

}  // namespace shoal::data
