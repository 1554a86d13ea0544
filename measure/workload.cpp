#include "measure/workload.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/fail.hpp"
#include "generator/name.hpp"

namespace ropejit {
namespace {

Workload read_workload(const nlohmann::json& row) {
  Workload workload;
  const auto read = [&](const char* key, auto& field) { field = row.value(key, field); };
  read("name", workload.name);
  read("about", workload.about);
  workload.operation = parse_operation(row.at("kernel").get<std::string>());
  read("batch", workload.batch);
  read("tokens", workload.tokens);
  read("heads", workload.heads);
  read("fan", workload.fan);
  read("copied", workload.copied);
  const std::string layout = row.value("layout", "bshd");
  workload.layout = layout == "sbhd"   ? Layout::sbhd
                    : layout == "bhsd" ? Layout::bhsd
                                       : Layout::bshd;
  read("in_place", workload.in_place);
  read("fused", workload.fused);
  read("grid", workload.grid);
  read("offset", workload.offset);
  read("token_offset", workload.token_offset);
  read("table_rows", workload.table_rows);
  read("packed_table", workload.packed_table);
  read("target", workload.target);
  return workload;
}

}  // namespace

const std::vector<Workload>& named_workloads() {
  static constexpr std::pair<std::string_view, std::string_view> kFiles[] = {
#include "workloads.inc"
  };
  static const std::vector<Workload> workloads = [] {
    std::vector<Workload> all;
    for (const auto& row : nlohmann::json::parse(kFiles[0].second))
      all.push_back(read_workload(row));
    return all;
  }();
  return workloads;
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
