#include "measure/workload.hpp"
#include "base/names.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.hpp"
#include "generator/name.hpp"

namespace ropejit {
namespace {

/// The fields that a row of JSON holds as they are.
template <class AnyWorkload, class Visit>
void for_each_plain_field(AnyWorkload& workload, const Visit& visit) {
  visit("about", workload.about);
  visit("batch", workload.batch);
  visit("tokens", workload.tokens);
  visit("heads", workload.heads);
  visit("fan", workload.fan);
  visit("copied", workload.copied);
  visit("norm_on_copied", workload.norm_on_copied);
  visit("first_stream", workload.first_stream);
  visit("in_place", workload.in_place);
  visit("fused", workload.fused);
  visit("grid", workload.grid);
  visit("offset", workload.offset);
  visit("token_offset", workload.token_offset);
  visit("sequences", workload.sequences);
  visit("table_rows", workload.table_rows);
  visit("packed_table", workload.packed_table);
  visit("shift", workload.shift);
  visit("target", workload.target);
}

Workload read_workload(const nlohmann::ordered_json& row) {
  Workload workload{.name = row.at("name").get<std::string>(),
                    .operation = parse_operation(row.at("kernel").get<std::string>())};
  workload.layout = find_named<Layout>(kLayoutNames, row.value("layout", "bshd")).value();
  for_each_plain_field(workload,
                       [&](const char* key, auto& field) { field = row.value(key, field); });
  return workload;
}

}  // namespace

TokenRange tokens_of(const Workload& workload, std::size_t index) {
  if (workload.first_stream == 0) return {0, workload.tokens};
  const std::int64_t border = std::min(workload.first_stream, workload.tokens);
  return 2 * index < workload.heads.size() ? TokenRange{0, border}
                                           : TokenRange{border, workload.tokens};
}

std::vector<std::int64_t> output_heads(const Workload& workload) {
  std::vector<std::int64_t> heads = workload.heads;
  for (std::size_t i = heads.size() > 1 ? 1 : 0; i < heads.size(); ++i) {
    if (workload.operation.head_map == HeadMap::repeat) heads[i] *= workload.fan;
    if (workload.operation.head_map == HeadMap::sum) heads[i] /= workload.fan;
  }
  return heads;
}

const std::vector<Workload>& named_workloads() {
  static constexpr std::pair<std::string_view, std::string_view> kFiles[] = {
#include "workloads.inc"
  };
  static const std::vector<Workload> workloads = [] {
    std::vector<Workload> all;
    for (const auto& row : nlohmann::ordered_json::parse(kFiles[0].second))
      all.push_back(read_workload(row));
    return all;
  }();
  return workloads;
}

nlohmann::ordered_json fields_of(const Workload& workload) {
  nlohmann::ordered_json row{{"kernel", name_of(workload.operation)},
                             {"layout", kLayoutNames[static_cast<int>(workload.layout)]}};
  for_each_plain_field(workload, [&](const char* key, const auto& field) { row[key] = field; });
  return row;
}

const Workload& workload_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Workload& workload : named_workloads()) {
    if (workload.name == name) return workload;
    names.push_back(workload.name);
  }
  refuse("there is no workload '{}'; choose from {}", name, fmt::join(names, ", "));
}

}  // namespace ropejit
