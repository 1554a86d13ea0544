#include "request/outputs.hpp"

#include "base/fail.hpp"

namespace ropejit {

SmallList<Output, kMaxTensors> find_outputs(const Request& request, Request::Value tensors) {
  const std::size_t count = request.count_items(tensors, "tensors", 1, kMaxTensors);
  const bool in_place = request.flag("inplace");
  if (request.has("out")) {
    if (in_place) refuse("inplace and out exclude each other; give one of them");
    if (count > 1) request.count_items(request.get("out"), "out", count, count);
  }
  SmallList<Output, kMaxTensors> outputs;
  bool any_new = false;
  for (std::size_t index = 0; index < count; ++index) {
    Output& output = outputs.emplace_back();
    output.existing =
        in_place ? request.item(tensors, index) : request.of_tensor("out", index, count);
    if (output.existing != nullptr) continue;
    output.dtype = request.of_tensor("out_dtype", index, count);
    output.heads = request.of_tensor("out_heads", index, count);
    any_new = true;
  }
  if (in_place && request.has("out_heads"))
    refuse("inplace and out_heads exclude each other; give one of them");
  for (const Key key : {Key("out_dtype"), Key("out_layout")}) {
    if (!any_new && request.has(key)) {
      refuse("{} describes new outputs, but with inplace or out there is none; leave it out",
             key.text());
    }
  }
  return outputs;
}

}  // namespace ropejit
