#include "request/request.hpp"

#include <string>
#include <vector>

#include "base/fail.hpp"
#include "base/nearest.hpp"

namespace ropejit {

Key key_named(std::string_view name) {
  std::vector<std::string> options;
  for (std::size_t index = 0; index < std::size(kWords); ++index) {
    const char* const keyword = kWords[index].keyword;
    if (keyword == nullptr) continue;
    if (keyword == name) return Key::at(index);
    options.emplace_back(keyword);
  }
  fail(ErrorCode::invalid_type, "there is no option '{}'; did you mean '{}'?", name,
       nearest(name, options));
}

Request::Value Request::of_tensor(Key key, std::size_t index, std::size_t count) const {
  const Value value = get(key);
  if (value == nullptr || !is_list(value)) return value;
  count_items(value, key.text(), count, count);
  const Value own = item(value, index);
  return is_none(own) ? nullptr : own;
}

std::size_t Request::count_items(Value list, std::string_view name, std::size_t least,
                                 std::size_t most) const {
  const std::size_t size = length(list, name);
  if (size >= least && size <= most) return size;
  if (least == most) refuse("{} has {} items, but needs {}", name, size, least);
  refuse("{} has {} items, but needs {} to {}", name, size, least, most);
}

}  // namespace ropejit
