// Cropping, flipping, resizing and tiling.
#include <set>

#include "tests/images/recorded.h"

using namespace shoal;
using namespace shoal::data;
using namespace shoal::test;
using Values = std::vector<int>;

namespace {

// Each pixel holds its own number.
Tensor numbered(const Shape& shape) { return arange(zeros(shape).numel()).reshape(shape).to(DType::uint8); }

}  // namespace

TEST_CASE("a crop is the part that was asked for, and never lies outside the image") {
  const Tensor image = numbered({2, 4, 5});
  CHECK(crop(image, 3, 2, {1, 3}).to_vector<int>() == Values{17, 18, 19, 37, 38, 39});
  CHECK(center_crop(image[0], {2, 1}).to_vector<int>() == Values{7, 12});
  CHECK(center_crop(image[0], {1, 4}).to_vector<int>() == Values{10, 11, 12, 13});  // 1.5 rows down, 0.5 columns in
  CHECK_ERROR(crop(image, 3, 0, 2), "crop", "top is 3", "[2, 4, 5]");
  CHECK_ERROR(crop(image, 0, -1, 2), "left -1");
  CHECK_ERROR(center_crop(image, 5), "center_crop", "5 by 5", "Resize or pad");
  CHECK_ERROR(random_crop(image, 0), "random_crop", "at least 1");
  CHECK_ERROR(random_crop(arange(3), 1), "[3]", "height, width");
}

TEST_CASE("random crops reach every place, and follow the seed") {
  const Tensor image = numbered({1, 4, 5});
  const auto corners = [&] {
    manual_seed(1);
    Values first_pixels;
    for (int i = 0; i < 100; ++i) first_pixels.push_back(random_crop(image, 3).to_vector<int>()[0]);
    return first_pixels;
  };
  const Values drawn = corners();
  CHECK(std::set(drawn.begin(), drawn.end()) == std::set{0, 1, 2, 5, 6, 7});
  CHECK(drawn == corners());
}

TEST_CASE("a horizontal flip swaps left and right, as often as it is asked to") {
  const Tensor image = numbered({1, 2, 3});
  CHECK(horizontal_flip(image).to_vector<int>() == Values{2, 1, 0, 5, 4, 3});
  manual_seed(2);
  for (const double probability : {0.0, 0.25, 1.0}) {
    int flips = 0;
    for (int i = 0; i < 400; ++i) flips += random_horizontal_flip(image, probability).to_vector<int>()[0] == 2;
    CHECK(std::abs(flips - 400 * probability) <= 4 * std::sqrt(400 * probability * (1 - probability)));
  }
  CHECK_ERROR(random_horizontal_flip(image, 50), "50", "0 to 1");
}

TEST_CASE("resize is within one level of Pillow's bilinear filter") {
  const Tensor image = from_pillow("rgb/").at("rgb.png");
  const StateDict sizes = from_pillow("resized/");
  REQUIRE(sizes.size() == 4);
  for (const auto& [name, expected] : sizes) {
    CHECK(levels_apart(resize(image, {expected.size(1), expected.size(2)}), expected) <= 1);
  }
  CHECK(levels_apart(resize(image, {9, 11}), image) == 0);
  CHECK(resize(full({1, 90, 70}, 255, {.dtype = DType::uint8}), {1, 3}).to_vector<int>() == Values{255, 255, 255});
}

TEST_CASE("resize of a floating batch enlarges as interpolate does, and shrinks by a triangle of weights") {
  manual_seed(3);
  for (const DType dtype : {DType::float32, DType::float64}) {
    const Tensor batch = randn({2, 3, 5, 4}, {.dtype = dtype}).transpose(2, 3), larger = resize(batch, {9, 7});
    CHECK((larger.dtype() == dtype && larger.device() == device()));
    CHECK_CLOSE(larger, interpolate(batch, {.size = {9, 7}, .mode = Interpolation::bilinear}));
  }
  // The weights are 1, 3, 3, 1, less what lies outside.
  CHECK_CLOSE(resize(tensor({0., 7., 0., 14.}).unsqueeze(0), {1, 2}), tensor({3., 7.}).unsqueeze(0));
}

TEST_CASE("resize_shorter_side keeps the proportions") {
  CHECK(resize_shorter_side(zeros({3, 30, 40}), 6).shape() == Shape{3, 6, 8});
  CHECK(resize_shorter_side(zeros({3, 10, 3}), 5).shape() == Shape{3, 16, 5});
  CHECK_ERROR(resize_shorter_side(zeros({3, 2, 2}), 0), "resize_shorter_side", "positive");
}

TEST_CASE("resize refuses to average classes or to drop a gradient") {
  CHECK_ERROR(resize(arange(4).reshape({2, 2}), 1), "resize", "int64", "interpolate");
  CHECK_ERROR(resize(zeros({2, 2}, {.requires_grad = true}), 1), "gradient", "detach");
  CHECK_ERROR(resize(zeros({2, 2}), {1, 0}), "1 by 0");
}

TEST_CASE("make_grid lays a batch out row by row") {
  const Tensor sheet = make_grid(numbered({3, 2, 1, 2}), {.columns = 2, .padding = 1, .pad_value = 99});
  REQUIRE((sheet.shape() == Shape{2, 5, 7} && sheet.dtype() == DType::uint8));
  CHECK(sheet[1].to_vector<int>() == Values{99, 99, 99, 99, 99, 99, 99,  //
                                            99, 2,  3,  99, 6,  7,  99,  //
                                            99, 99, 99, 99, 99, 99, 99,  //
                                            99, 10, 11, 99, 99, 99, 99,  //
                                            99, 99, 99, 99, 99, 99, 99});
  CHECK(make_grid(zeros({3, 1, 4, 4})).shape() == Shape{1, 8, 20});
  CHECK_ERROR(make_grid(zeros({3, 4, 4})), "make_grid", "[3, 4, 4]");
  CHECK_ERROR(make_grid(zeros({1, 1, 4, 4}), {.columns = 0}), "columns is 0");
}
