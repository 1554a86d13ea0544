#include <cmath>
#include <cstddef>

#include <fmt/ranges.h>

#include "base/fail.hpp"
#include "ropejit/model.hpp"

// The grid keeps its proportions, fills the trained one along one side, and is centred along the
// other. Sizes and margins are whole, with ties to even as in Python.
ropejit::Grid ropejit::fit_grid(const RopeDescription& rope, const PerAxis& sizes) {
  bool valid = sizes.size() == rope.split.size() && sizes.size() >= rope.trained_grid.size();
  for (const std::int64_t size : sizes) valid = valid && size > 0;
  if (!valid) {
    refuse("the grid is [{}], but needs a positive size for each of the {} axes",
           fmt::join(sizes, ", "), rope.split.size());
  }
  if (rope.moves_grid) {
    fail(ErrorCode::unsupported,
         "this model centres or spreads a grid by a rule of its own; pass its positions, or the "
         "grid's origin or step");
  }
  Grid grid{.sizes = sizes};
  if (rope.trained_grid.size() != 2) return grid;

  const std::size_t first = sizes.size() - 2;
  const auto given = [&](std::size_t side) { return static_cast<double>(sizes[first + side]); };
  const auto trained = [&](std::size_t side) {
    return static_cast<double>(rope.trained_grid[side]);
  };
  const std::size_t full = given(0) / given(1) > trained(0) / trained(1) ? 0 : 1;
  for (std::size_t axis = 0; axis < first; ++axis) {
    grid.shift.push_back(0.0);
    grid.step.push_back(1.0);
  }
  for (std::size_t side = 0; side < 2; ++side) {
    const double count = given(side);
    const double span = std::nearbyint(trained(full) / given(full) * count);
    const double start = std::nearbyint((trained(side) - span) / 2);
    const double last = (start + span) * (count - 1) / count;
    grid.shift.push_back(start);
    grid.step.push_back(count > 1 ? (last - start) / (count - 1) : 1.0);
  }
  return grid;
}
