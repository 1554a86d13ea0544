#include "request/reader.hpp"

#include <fmt/ranges.h>

namespace ropejit {
namespace {

/// [..., heads * head_dim] becomes [..., heads, head_dim].
void unflatten_heads(Tensor& tensor, std::string_view name, std::int64_t head_dim) {
  const std::size_t last = tensor.shape.size() - 1;
  if (head_dim <= 0 || tensor.shape[last] % head_dim != 0 || last < 1 || last > 2) {
    refuse("head_dim is {}, so {} must be [tokens, heads * {}] or have a batch too, but it is [{}]",
           head_dim, name, head_dim, fmt::join(tensor.shape, ", "));
  }
  tensor.shape[last] /= head_dim;
  tensor.shape.push_back(head_dim);
  tensor.strides.push_back(tensor.strides[last]);
  if (tensor.shape[last] > 1) tensor.strides[last] *= head_dim;
}

}  // namespace

Layout OptionReader::read_layout() const {
  const std::string_view word = request_.text("layout", "thd");
  if (word == "thd") return Layout::bshd;
  const std::optional<Layout> layout = find_named<Layout>(kLayoutNames, word);
  if (!layout) refuse("layout is '{}'; use 'bshd', 'bhsd', 'sbhd' or 'thd'", word);
  if (layout == Layout::bhsd && request_.has("head_dim"))
    refuse("head_dim needs heads last, but layout is 'bhsd'");
  return *layout;
}

Pairing OptionReader::read_pairing() const {
  const bool interleaved = request_.flag("interleaved");
  if (interleaved && request_.has("pairing"))
    refuse("interleaved and pairing exclude each other; give one of them");
  Pairing pairing = interleaved ? Pairing::interleaved : Pairing::half_split;
  read_choice("pairing", kPairingNames, pairing);
  return pairing;
}

void OptionReader::read_pages(Pages& pages, std::optional<Layout>& cache_layout) const {
  require("page_bounds", "page_table");
  require("sequence_ids", "page_table");
  read_option("page_table", pages.table);
  read_option("page_bounds", pages.bounds);
  read_option("sequence_ids", pages.sequences);
  if (request_.has("cache_layout"))
    read_choice("cache_layout", kLayoutNames, cache_layout.emplace());
}

void OptionReader::read_scaling(DynamicScaling& scaling) const {
  for (const Key key : {Key("scale_span"), Key("scale_floor")}) require(key, "dynamic_scale");
  read_choice("scale_span", kScaleSpanNames, scaling.span);
  scaling.floor = request_.real("scale_floor", scaling.floor);
  scaling.power_of_two = request_.flag("scale_pow2");
}

void OptionReader::read_scale(Value value, double& number, Tensor& tensor) const {
  if (value == nullptr) return;
  if (request_.is_tensor(value)) {
    request_.read(value, "out_scale", tensor);
  } else {
    number = request_.as_real(value, "out_scale");
  }
}

void OptionReader::read_heads(Value value, std::string_view name, Tensor& tensor,
                              bool may_be_cache) const {
  request_.read(value, name, tensor);
  if (!request_.has("head_dim")) return;
  if (!may_be_cache || tensor.shape.size() != 4 || !request_.has("cache_layout"))
    unflatten_heads(tensor, name, request_.integer("head_dim"));
}

}  // namespace ropejit
