#include "python/native/models.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "generator/words.hpp"
#include "models/model.hpp"
#include "models/rope.hpp"
#include "ropejit/model.hpp"

namespace ropejit::python {
namespace {

namespace nb = nanobind;

template <class T>
std::optional<T> rope_option(const nb::dict& options, const char* name, const char* expected) {
  if (!options.contains(name) || options[name].is_none()) return std::nullopt;
  const nb::object given = options[name];
  T value{};
  if (!nb::try_cast(given, value)) {
    fail(ErrorCode::invalid_type, "{} is {}, but must be {}", name, nb::repr(given).c_str(),
         expected);
  }
  return value;
}

PerAxis per_axis(const nb::dict& given, const char* name) {
  const auto sizes = rope_option<std::vector<std::int64_t>>(given, name, "a list of ints");
  if (!sizes) return {};
  if (sizes->size() > kMaxAxes) {
    refuse("{} has {} axes, but may have {} at most", name, sizes->size(), kMaxAxes);
  }
  return {sizes->begin(), sizes->end()};
}

RopeOptions rope_options(const nb::dict& given) {
  RopeOptions options = {
      .model_type = rope_option<std::string>(given, "model_type", "a str").value_or(""),
      .head_dim = rope_option<std::int64_t>(given, "head_dim", "an int"),
      .rotary_dim = rope_option<std::int64_t>(given, "rotary_dim", "an int"),
      .rotary_offset = rope_option<std::int64_t>(given, "rotary_offset", "an int"),
      .theta = rope_option<double>(given, "theta", "a float"),
      .scaling = rope_option<std::string>(given, "scaling", "a dict or a str").value_or("")};
  if (const auto interleaved = rope_option<bool>(given, "interleaved", "a bool")) {
    options.pairing = *interleaved ? Pairing::interleaved : Pairing::half_split;
  }
  if (const auto pairing = rope_option<std::string>(given, "pairing", "a str")) {
    if (options.pairing == Pairing::interleaved) {
      refuse("interleaved and pairing exclude each other; give one of them");
    }
    options.pairing = require_named<Pairing>(kPairingNames, "pairing", *pairing);
  }
  if (const auto round_robin = rope_option<bool>(given, "round_robin", "a bool")) {
    options.axis_order = *round_robin ? AxisOrder::round_robin : AxisOrder::sections;
  }
  if (const auto ladder = rope_option<std::string>(given, "ladder", "a str")) {
    options.ladder = require_named<Ladder>(models::kLadderNames, "ladder", *ladder);
  }
  options.split = per_axis(given, "split");
  return options;
}

std::string bytes_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::string describe_file(const nb::bytes& path, const nb::dict& options) {
  return json_text(read_model(bytes_of(path), rope_options(options)));
}

std::string describe_config(const nb::bytes& config, const nb::dict& options) {
  return json_text(parse_model(bytes_of(config), rope_options(options)));
}

std::string describe_by_rows(const std::string& config, const std::string& rows, bool strict) {
  const models::Families families(models::Json::parse(rows));
  return json_text(models::describe_model(
      config, families, {}, strict ? models::Unread::refused : models::Unread::ignored));
}

std::string describe_arguments(const nb::dict& options) {
  return json_text({.ropes = {describe_rope(rope_options(options))}});
}

std::pair<std::vector<double>, double> rope_frequencies(const nb::dict& options,
                                                        std::int64_t length) {
  PairFrequencies result = pair_frequencies(describe_rope(rope_options(options)), length);
  return {std::move(result.radians_per_position), result.scale};
}

/// The origin and the step, both empty for whole positions.
std::pair<std::vector<double>, std::vector<double>> grid_placement(const nb::dict& given) {
  const RopeDescription rope{
      .split = per_axis(given, "split"),
      .trained_grid = per_axis(given, "trained_grid"),
      .moves_grid = rope_option<bool>(given, "moves_grid", "a bool").value_or(false)};
  const Grid grid = fit_grid(rope, per_axis(given, "grid"));
  return {{grid.shift.begin(), grid.shift.end()}, {grid.step.begin(), grid.step.end()}};
}

}  // namespace
}  // namespace ropejit::python

void bind_models(nanobind::module_& module) {
  module.def("describe_file", ropejit::python::describe_file);
  module.def("describe_config", ropejit::python::describe_config);
  module.def("describe_by_rows", ropejit::python::describe_by_rows);
  module.def("describe_arguments", ropejit::python::describe_arguments);
  module.def("rope_frequencies", ropejit::python::rope_frequencies);
  module.def("grid_placement", ropejit::python::grid_placement);
  module.def("known_model_types", ropejit::known_model_types);
}
