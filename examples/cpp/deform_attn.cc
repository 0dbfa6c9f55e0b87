// One query samples the middle of a 2 x 2 map, forward and backward.

#include <gatherops/gatherops.h>

#include <array>
#include <exception>
#include <iostream>

int main() try {
  using gatherops::MutableTensorView;
  using gatherops::TensorView;

  const std::array pixels{1.0F, 2.0F, 3.0F, 6.0F};
  const std::array height_and_width{2, 2};
  const std::array x_and_y{0.5F, 0.5F};
  const float one = 1;

  const TensorView value(pixels.data(), {1, 4, 1, 1});             // [B, S, M, D]
  const TensorView shapes(height_and_width.data(), {1, 2});        // [L, 2]
  const TensorView locations(x_and_y.data(), {1, 1, 1, 1, 1, 2});  // [B, Q, M, L, P, 2]
  const TensorView weights(&one, {1, 1, 1, 1, 1});                 // [B, Q, M, L, P]
  const gatherops::Context context;

  float sample = 0;
  gatherops::deform_attn(context, value, shapes, locations, weights, {&sample, {1, 1, 1}});

  std::array<float, 2> slope{};
  gatherops::deform_attn_backward(
      context, value, shapes, locations, weights, /*grad_output=*/{&one, {1, 1, 1}},
      {.sampling_locations = MutableTensorView(slope.data(), locations.shape())});

  std::cout << "sample " << sample << ", slope (" << slope[0] << ", " << slope[1] << ")\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
