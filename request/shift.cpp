#include <algorithm>
#include <array>

#include "request/reader.hpp"

namespace ropejit {
namespace {

/// The options of `apply` that a shift has too. It ignores `scale`, being a pure rotation.
constexpr std::array<Key, 23> kSharedKeys{
    "frequencies",  "scale",       "rotary_dim",    "rotary_offset", "interleaved",     "pairing",
    "split",        "round_robin", "layout",        "head_dim",      "rotate",          "hadamard",
    "out",          "out_scale",   "dynamic_scale", "scale_floor",   "scale_pow2",      "slots",
    "cache_layout", "page_table",  "page_bounds",   "sequence_ids",  "dependent_launch"};

class ShiftReader : OptionReader {
 public:
  ShiftReader(const Request& request, Shift& shift) : OptionReader(request), shift_(shift) {}

  void refuse_other_options() const {
    for (std::size_t row = 0; row < std::size(kWords); ++row) {
      const Key key = Key::at(row);
      if (!request_.has(key) || kWords[row].only_in_shift || std::ranges::count(kSharedKeys, key))
        continue;
      refuse("{} is no option of a shift, which only turns keys further by their frequencies",
             key.text());
    }
  }

  void read_rotation() {
    if (!request_.has("by")) refuse("by is missing; give the distance in positions");
    if (const Value by = request_.get("by"); request_.is_tensor(by)) {
      read_option("by", shift_.by_row);
    } else if (request_.is_list(by)) {
      read_integers("by", shift_.by);
    } else {
      shift_.by = {request_.integer("by")};
    }
    read_option("frequencies", shift_.frequencies);
    const Extents& pairs = shift_.frequencies.shape;
    if (const std::int64_t width = request_.integer("rotary_dim");
        request_.has("rotary_dim") && pairs.size() == 1 && width != 2 * pairs[0]) {
      refuse("rotary_dim is {}, but frequencies has {} pairs", width, pairs[0]);
    }
    shift_.rotary_offset = request_.integer("rotary_offset");
    shift_.pairing = read_pairing();
    if (request_.has("split")) read_integers("split", shift_.split);
    if (request_.flag("round_robin")) shift_.axis_order = AxisOrder::round_robin;
    shift_.hadamard = request_.flag("hadamard");
  }

  void read_storage() {
    shift_.layout = read_layout();
    read_option("slots", shift_.slots);
    read_option("out_slots", shift_.out_slots);
    read_pages(shift_.pages, shift_.cache_layout);
    read_scaling(shift_.scaling);
    if (request_.has("dependent_launch"))
      shift_.dependent_launch = request_.flag("dependent_launch");
  }

  void read_layers(Value keys) {
    const std::size_t count = request_.length(keys, "keys");
    shift_.layers.resize(count);
    for (std::size_t index = 0; index < count; ++index) {
      const auto value_of = [&](Key key) { return request_.of_tensor(key, index, count); };
      Layer& layer = shift_.layers[index];
      read_heads(request_.item(keys, index), "keys", layer.keys);
      if (const Value out = value_of("out")) read_heads(out, "out", layer.out);
      if (const Value rotate = value_of("rotate"))
        layer.rotate = request_.as_flag(rotate, "rotate");
      read_scale(value_of("out_scale"), layer.scale, layer.scale_tensor);
      if (const Value scales = value_of("dynamic_scale"))
        request_.read(scales, "dynamic_scale", layer.dynamic_scale);
      if (const Value scales = value_of("out_dynamic_scale"))
        request_.read(scales, "out_dynamic_scale", layer.out_dynamic_scale);
    }
  }

 private:
  Shift& shift_;
};

}  // namespace

Shift translate_shift(const Request& request, Request::Value keys) {
  Shift shift;
  ShiftReader reader(request, shift);
  reader.refuse_other_options();
  reader.read_rotation();
  reader.read_storage();
  reader.read_layers(keys);
  return shift;
}

}  // namespace ropejit
